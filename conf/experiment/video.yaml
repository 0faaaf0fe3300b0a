# @package _global_
# Not in the paper: the same teacher and student, on frames fused from clips.
defaults:
  - override /generator: pyramid
  - override /loss: fused
  - override /turbulence: wide
  - override /camera: varied
name: video
student: true
generator: {temporal: true}
schedule: {orthogonal: true}
reproducer: {sigmas: [0.3, 1.0, 2.5, 6.0]}  # turbulence-free clips need an almost identity blur
clips:
  count: 6000       # maximum number of simulated clips in the clip cache; the real cache has 1/20 as many
  reuse: 150        # crops sampled per clip added to the cache; 0 samples from all clips from the start
  batch: 4          # clips fused per batch; a GPU allows many more
  device: cpu       # device that fuses the clips, such as cuda
  margin: 16        # clip size minus crop size, in pixels
  longest: 52       # maximum clip length, in frames
  plain: 0.40       # fraction of baseline clips: the paper's turbulence, with almost no camera degradation
  compressed: 0.15  # fraction of clips with the paper's turbulence, no lens blur, and H.264 compression
  calm: 0.04        # fraction of clips without turbulence blur: undistorted, or with water-surface distortion
  drawn: 0.45       # fraction of clips of synthetic text and shapes; much lower with the paper's turbulence
  # Target blur fraction: how much of a fused frame's blur is added to a photograph's ground truth (not in plain clips).
  restraint: 0.25
  # Focal length relative to the simulator's, sampled for the remaining clips.
  zooms: [0.75, 0.85, 1, 1, 1, 1, 1.2, 1.4, 1.7, 2.4]
