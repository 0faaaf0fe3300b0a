_target_: realatm.data.module.DataSettings
clean: null            # directory tree of sharp images or videos
pairs: null            # instead of clean: degraded data with ground truth, in a layout that `realatm evaluate` reads
real: null             # directory tree of videos or image sequences with real turbulence
test: null             # clean or paired scenes for the final test; null takes them from clean or pairs
drawn: 0.0             # not in the paper: fraction of a single-frame teacher's crops that are synthetic text and shapes
crop: 160              # crop size, in pixels
batch: 16              # crops per domain, summed over all ranks
workers: 4             # data loader processes per rank
resident: false        # keep the clip caches in GPU memory; the workers generate the clips in advance
validation_share: 0.1  # fraction of the scenes held out for validation
validation_pairs: 128  # number of validation samples
test_pairs: 2500       # number of test samples
split_seed: 0
video_megabytes: 1024  # maximum size of one video in the decoded-frame cache
