"""Selects the encoder and the pixel format of an output video."""

from contextlib import suppress
from dataclasses import dataclass, field

import av

from realatm.errors import InputError
from realatm.media.frame import Frame
from realatm.media.info import VideoInfo

CODECS_BY_SUFFIX = {
    ".mp4": ("h264", "hevc"),
    ".m4v": ("h264", "hevc"),
    ".mov": ("h264", "hevc", "prores"),
    ".mkv": ("h264", "hevc", "prores", "ffv1"),
    ".avi": ("ffv1", "h264"),
    ".webm": ("vp9",),
    ".gif": ("gif",),
    ".y4m": ("rawvideo",),
}
"""The codecs that each container can be written with. The first is the default."""
EDITING_CODECS = {
    **dict.fromkeys(("prores", "dnxhd"), (".mov", ".mkv")),
    **dict.fromkeys(("cfhd", "v210", "qtrle", "png"), (".mov", ".avi")),
    **dict.fromkeys(("ffv1", "utvideo", "huffyuv", "ffvhuff", "magicyuv"), (".mkv", ".avi")),
}
"""For each intermediate or lossless codec, the containers that can keep it. The first container is the default."""
_MAX_BIT_DEPTHS = {"h264": 10, "hevc": 12, "prores": 10, "vp9": 8, "gif": 8}
"""The highest number of bits per sample that is written, by codec."""
_MIN_HEVC_SIZE_PIXELS = 64  # one coding tree unit; x265 corrupts its memory on some smaller frames
_CRF_BY_QUALITY = {"low": 26, "medium": 19, "high": 12, "best": 6}
_PRORES_PROFILES = {"low": "proxy", "medium": "standard", "high": "hq", "best": "4444"}
"""The ProRes profile for each value of ``--quality``."""
_DNXHR_PROFILES = {"yuv422p": "dnxhr_hq", "yuv422p10le": "dnxhr_hqx"}
"""The DNxHR profile for each 4:2:2 pixel format."""


@dataclass(frozen=True)
class EncoderConfig:
    """The name, pixel format and private options of an FFmpeg encoder."""

    name: str
    pixel_format: str
    options: dict[str, str] = field(default_factory=dict)

    @property
    def supports_mastering_data(self) -> bool:
        """Whether the encoder stores HDR mastering display metadata and content light levels."""
        return self.name in ("libx264", "libx265")

    @property
    def codec(self) -> str:
        """The name of the codec that the encoder implements, such as ``h264`` for ``libx264``."""
        return av.Codec(self.name, "w").canonical_name

    def supports_frame_size(self, width: int, height: int, info: VideoInfo) -> bool:
        """Return whether the encoder accepts ``width`` by ``height`` pixels at the frame rate of ``info``."""
        with suppress(av.FFmpegError, ValueError):
            context = av.CodecContext.create(self.name, "w")
            assert isinstance(context, av.VideoCodecContext)
            context.width, context.height, context.pix_fmt = width, height, self.pixel_format
            context.time_base, context.options = 1 / info.frame_rate, dict(self.options)
            context.open()
            return True
        return False


def _get_yuv_pixel_format(chroma: str, bit_depth: int, has_alpha: bool = False) -> str:
    """Return the name of the planar YUV format with subsampling ``chroma`` and at least ``bit_depth`` bits, up to 16.

    >>> _get_yuv_pixel_format("420", 8), _get_yuv_pixel_format("444", 9, has_alpha=True)
    ('yuv420p', 'yuva444p10le')
    """
    bits = next(bits for bits in (8, 10, 12, 16) if bits >= min(bit_depth, 16))
    return f"yuv{'a' * has_alpha}{chroma}p" + f"{bits}le" * (bits > 8)


def _format_h26x_parameters(parameters: dict[str, str]) -> str:
    """Return the non-empty ``parameters`` in the ``name=value:name=value`` syntax of x264 and x265."""
    return ":".join(f"{name}={value}" for name, value in parameters.items() if value)


def _configure_h26x_encoder(codec: str, info: VideoInfo, first_frame: Frame, quality: str) -> EncoderConfig:
    """Return an x264 or x265 configuration for ``codec``, which is ``h264`` or ``hevc``.

    ``info`` describes the source, ``first_frame`` gives the output size, and ``quality`` is a key of
    ``_CRF_BY_QUALITY``. Chroma is 4:2:0, which every player supports. An H.264 or HEVC source keeps its subsampling,
    and an odd frame size requires 4:4:4.
    """
    height, width = first_frame.pixels.shape[:2]
    chroma = info.chroma if info.codec in ("h264", "hevc") and info.chroma else "420"
    if height % 2 or width % 2:
        chroma = "444"
    pixel_format = _get_yuv_pixel_format(chroma, min(info.bit_depth, _MAX_BIT_DEPTHS[codec]))
    options = {"crf": str(_CRF_BY_QUALITY[quality])}
    if codec == "hevc":
        if min(height, width) < _MIN_HEVC_SIZE_PIXELS:
            raise InputError(
                f"HEVC requires a width and height of at least {_MIN_HEVC_SIZE_PIXELS} pixels, but the frames are "
                f"{width}x{height}; use --codec h264"
            )
        parameters = {"log-level": "none", "master-display": info.mastering_display, "max-cll": info.light_levels}
        options |= {"preset": "ultrafast", "x265-params": _format_h26x_parameters(parameters)}
        return EncoderConfig("libx265", pixel_format, options)
    parameters = {"mastering-display": info.mastering_display, "cll": info.light_levels}
    # At a low CRF, ultrafast costs only file size, except that it causes banding in 10-bit gradients.
    preset = "ultrafast" if quality in ("high", "best") and info.bit_depth <= 8 else "superfast"
    options |= {"preset": preset, "x264-params": _format_h26x_parameters(parameters)}
    return EncoderConfig("libx264", pixel_format, options)


def _configure_prores_encoder(info: VideoInfo, first_frame: Frame, quality: str | None) -> EncoderConfig:
    """Return a ProRes configuration for the source ``info``. ``quality`` is a key of ``_PRORES_PROFILES``, or None.

    If ``quality`` is None, a ProRes source keeps its profile. Alpha in ``first_frame`` requires the 4444 profile.
    """
    has_alpha = first_frame.alpha is not None
    if quality is None and info.codec == "prores":
        profile = info.profile.lower().replace("xq", "4444xq") or "hq"
    else:
        profile = _PRORES_PROFILES[quality or ("best" if info.chroma == "444" else "high")]
    if has_alpha and "4444" not in profile:
        profile = "4444"
    pixel_format = (
        _get_yuv_pixel_format("444", 10, has_alpha) if "4444" in profile else _get_yuv_pixel_format("422", 10)
    )
    return EncoderConfig("prores_ks", pixel_format, {"profile": profile, "vendor": "apl0"})


def _configure_ffv1_encoder(info: VideoInfo, first_frame: Frame, suffix: str) -> EncoderConfig:
    """Return an FFV1 configuration that preserves the bit depth in ``info``, and ``first_frame``'s channels and alpha.

    A YUV source stays YUV, unless it has alpha or the container ``suffix`` is ``".avi"``.
    """
    is_high_bit_depth, has_alpha = info.bit_depth > 8, first_frame.alpha is not None
    if has_alpha:
        pixel_format = "gbrap16le" if is_high_bit_depth else "bgra"
    elif first_frame.pixels.shape[2] == 1:
        pixel_format = "gray16le" if is_high_bit_depth else "gray"
    elif info.chroma in ("420", "422", "444") and suffix != ".avi":  # AVI cannot store the YUV color matrix
        pixel_format = _get_yuv_pixel_format(info.chroma, info.bit_depth)
    else:
        pixel_format = "gbrp16le" if is_high_bit_depth else "bgr0"
    return EncoderConfig("ffv1", pixel_format)


def _configure_source_codec_encoder(info: VideoInfo, first_frame: Frame) -> EncoderConfig | None:
    """Return a configuration with the same codec and pixel format as the source that ``info`` describes.

    Return None if that encoder rejects the size of ``first_frame``, or if ``first_frame`` is RGB and the source's pixel
    format is grayscale, as after demosaicing.
    """
    options = {"profile": _DNXHR_PROFILES.get(info.pixel_format, "dnxhr_444")} if info.codec == "dnxhd" else {}
    encoder = EncoderConfig(info.codec, info.pixel_format, options)
    height, width, channel_count = first_frame.pixels.shape
    is_demosaiced = channel_count == 3 and len(av.VideoFormat(info.pixel_format).components) < 3
    return encoder if not is_demosaiced and encoder.supports_frame_size(width, height, info) else None


def _select_default_codec(suffix: str, info: VideoInfo, first_frame: Frame) -> str:
    """Return the name of the codec for the container ``suffix`` when the user specifies none.

    This is the first of ``CODECS_BY_SUFFIX[suffix]``, with two exceptions. MOV uses ProRes and Matroska uses ProRes or
    FFV1 if ``info.codec`` is one of ``EDITING_CODECS`` for that container or ``first_frame`` is transparent; Matroska
    also uses FFV1 for SER and for more than 10 bits. Otherwise, an HEVC source of more than 8 bits stays HEVC if the
    container supports it.
    """
    is_editing_codec = suffix in EDITING_CODECS.get(info.codec, ())
    if is_editing_codec and info.codec == "prores":
        return "prores"
    needs_editing_codec = is_editing_codec or first_frame.is_transparent
    if suffix == ".mov" and needs_editing_codec:
        return "prores"
    if suffix == ".mkv" and (needs_editing_codec or info.codec == "ser" or info.bit_depth > 10):
        return "ffv1"
    if info.codec == "hevc" and info.bit_depth > 8 and "hevc" in CODECS_BY_SUFFIX[suffix]:
        return "hevc"  # few devices decode 10-bit H.264
    return CODECS_BY_SUFFIX[suffix][0]


def validate_codec(suffix: str, codec: str | None) -> None:
    """Raise an ``InputError`` if the container ``suffix`` (empty for a directory) does not support ``codec``."""
    if codec and codec not in CODECS_BY_SUFFIX.get(suffix, ()):
        valid_suffixes = " or ".join(name for name, codecs in CODECS_BY_SUFFIX.items() if codec in codecs)
        raise InputError(f"{suffix or 'a frame directory'} does not support --codec {codec}; write {valid_suffixes}")


def select_encoder(
    suffix: str, info: VideoInfo, first_frame: Frame, codec: str | None, quality: str | None
) -> EncoderConfig:
    """Return the encoder configuration for the container ``suffix`` and the source that ``info`` describes.

    ``first_frame`` gives the output's size, channels and alpha. ``codec`` and ``quality`` are the user's options, or
    None to derive them from the source.

    Raises:
        InputError: ``codec`` is None, and the default codec cannot store a source of more than 10 bits.
    """
    uses_source_codec = (
        codec in (None, info.codec) and info.codec != "prores" and suffix in EDITING_CODECS.get(info.codec, ())
    )
    if uses_source_codec and (encoder := _configure_source_codec_encoder(info, first_frame)):
        return encoder
    if codec is None:
        codec = _select_default_codec(suffix, info, first_frame)
        # ProRes 4444 decodes to 12 bits even if it was encoded from 10.
        has_at_most_10_bits = info.codec == "prores" or info.bit_depth <= 10
        if info.bit_depth > _MAX_BIT_DEPTHS.get(codec, 32) and not has_at_most_10_bits:
            raise InputError(
                f"{codec} in {suffix} cannot store {info.bit_depth} bits per sample, "
                f"only {_MAX_BIT_DEPTHS[codec]}; write .mkv or a frame directory, or pass --codec"
            )
    if codec in ("h264", "hevc"):
        return _configure_h26x_encoder(codec, info, first_frame, quality or "high")
    if codec == "prores":
        return _configure_prores_encoder(info, first_frame, quality)
    if codec == "ffv1":
        return _configure_ffv1_encoder(info, first_frame, suffix)
    if codec == "vp9":
        crf = str(_CRF_BY_QUALITY[quality or "high"])
        options = {"crf": crf, "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"}
        return EncoderConfig("libvpx-vp9", _get_yuv_pixel_format("420", 8, first_frame.is_transparent), options)
    if codec == "gif":
        return EncoderConfig("gif", "pal8")
    if first_frame.pixels.shape[2] == 1:
        return EncoderConfig("rawvideo", "gray16le" if info.bit_depth > 8 else "gray")
    chroma = info.chroma if info.chroma in ("420", "422") else "444"
    return EncoderConfig("rawvideo", _get_yuv_pixel_format(chroma, info.bit_depth))
