"""Maps a result from the working geometry back to the input frame: its size, its overlays and its letterbox."""

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.fusion.analysis.working_geometry import WorkingGeometry, upsample_edge_preserving
from realatm.fusion.constants import NARROW_FEATHER_SIGMA
from realatm.fusion.video.shot import StabilizedFrame
from realatm.imaging import blur_image, dilate_image, resize_image, warp_by_flow
from realatm.networks.conditioning import ConditionedFrame
from realatm.registration.flow_fields import compose_flows, find_row_bands, invert_flow
from realatm.tensors import pixels_to_planes


def upsample_flow(flow: Tensor, geometry: WorkingGeometry) -> Tensor:
    """Return ``flow`` as ``(B, 2, *geometry.active_size)``, in input pixels.

    ``flow`` ``(B, 2, h, w)`` covers the padded working frame at any resolution, and is in working pixels.
    """
    return (
        resize_image(geometry.crop_padding(resize_image(flow, geometry.padded_size)), geometry.active_size)
        * geometry.scale
    )


def _blend_with_input(
    restored_image: Tensor, input_pixels: Tensor, geometry: WorkingGeometry, flow_to_input: Tensor, blend_weight: float
) -> Tensor:
    """Return the warped blend of the input frame (``blend_weight=0``) and ``restored_image`` (``blend_weight=1``).

    Before blending, both images are warped to a common position, which is the fraction ``blend_weight`` of the way from
    the input frame to ``restored_image``. This prevents double edges.

    Args:
        restored_image: The restored active area, ``(1, 3, *geometry.active_size)`` in about [0, 1], as is the result.
        input_pixels: The input frame, ``(H, W, 1 or 3)``, as integers or as floats in [0, 1].
        flow_to_input: The flow from ``restored_image`` to the input frame, ``(1, 2, h, w)`` in working pixels.
    """
    partial_flow = blend_weight * flow_to_input
    warped_input = warp_by_flow(
        geometry.crop_active_area(input_pixels), upsample_flow(partial_flow, geometry), "cubic", "mirror"
    )
    flow_to_restored = compose_flows(partial_flow, invert_flow(flow_to_input))
    warped_restored = warp_by_flow(restored_image, upsample_flow(flow_to_restored, geometry), "cubic", "mirror")
    return warped_input.lerp(warped_restored, blend_weight)


def composite_overlays_and_letterbox(
    image: Tensor, input_pixels: Tensor, geometry: WorkingGeometry, overlays: Tensor | None
) -> Tensor:
    """Return ``image`` with the overlays and the letterbox of the input frame, ``(1, 3, H, W)``.

    Args:
        image: The restored active area, ``(1, 3, *geometry.active_size)`` in [0, 1]. It is modified in place.
        input_pixels: The input frame, ``(H, W, 1 or 3)``, as integers or as floats in [0, 1].
        overlays: A mask ``(1, 1, *geometry.working_size)`` that is 1 where the input is copied, or None.
    """
    if overlays is not None:
        alpha = blur_image(dilate_image(overlays), NARROW_FEATHER_SIGMA)
        bands, scale = find_row_bands(alpha, 1), image.shape[2] / alpha.shape[2]
        alpha = resize_image(alpha, image.shape)
        for band in bands:
            rows = slice(round(band.start * scale), round(band.stop * scale))
            input_rows = pixels_to_planes(input_pixels[geometry.active_area][rows], geometry.device)
            image[:, :, rows].lerp_(input_rows, alpha[:, :, rows])
    if image.shape[2:] == input_pixels.shape[:2]:
        return image
    full_frame = pixels_to_planes(input_pixels, geometry.device)
    full_frame[..., geometry.active_area.rows, geometry.active_area.columns] = image
    return full_frame


def compose_frame(
    restored_image: Tensor,
    input_pixels: Tensor,
    stabilized_frame: StabilizedFrame,
    flow_to_input: Tensor,
    blend_weight: float,
) -> Tensor:
    """Return ``restored_image`` at the input size, with overlays and letterbox, ``(1, 3, H, W)`` in about [0, 1].

    Args:
        restored_image: RGB ``(1, 3, *padded_size)`` in about [0, 1], in the input frame's exposure.
        input_pixels: The input frame, ``(H, W, 1 or 3)``, as integers or as floats in [0, 1].
        stabilized_frame: Supplies the working geometry and the overlay mask.
        flow_to_input: The displacement from each cell of ``restored_image`` to its position in the input frame,
            ``(1, 2, h, w)`` in working pixels.
        blend_weight: 0 gives the input frame, and 1 gives ``restored_image``.
    """
    geometry = stabilized_frame.geometry
    image = upsample_edge_preserving(geometry.crop_padding(restored_image), geometry.active_size)
    if blend_weight < 1:
        image = _blend_with_input(image, input_pixels, geometry, flow_to_input, blend_weight)
    return composite_overlays_and_letterbox(image, input_pixels, geometry, stabilized_frame.overlays)


def compose_conditioned_frame(input_pixels: Tensor, stabilized_frame: StabilizedFrame) -> Tensor:
    """Return the generator's input, ``(1, 9, H, W)``, in the input frame's size and range, for external inference.

    ``stabilized_frame`` is the fusion result of the input frame ``input_pixels`` ``(H, W, 1 or 3)``, which holds
    integers or floats in [0, 1].
    """
    geometry, rendered_frame, blend_weight = (
        stabilized_frame.geometry,
        stabilized_frame.render_frame(),
        stabilized_frame.turbulence_weight,
    )
    conditioned_frame = rendered_frame.conditioned
    exposed_images = map(
        rendered_frame.exposure.denormalize_image, (conditioned_frame.fused_image, conditioned_frame.frame)
    )
    fused_image, frame = (
        compose_frame(image, input_pixels, stabilized_frame, rendered_frame.flow_to_input, blend_weight)
        for image in exposed_images
    )
    frame_counts = 1 + blend_weight * (conditioned_frame.frame_counts - 1)
    variance = blend_weight * conditioned_frame.variance * rendered_frame.exposure.gain.square()
    maps = geometry.crop_padding(
        resize_image(torch.cat([frame_counts, variance], 1), conditioned_frame.fused_image.shape)
    )
    rows, columns = geometry.active_area
    letterbox = columns.start, input_pixels.shape[1] - columns.stop, rows.start, input_pixels.shape[0] - rows.stop
    frame_counts, variance = F.pad(maps, letterbox).split(1, 1)
    return ConditionedFrame(fused_image, frame_counts, conditioned_frame.tilt, variance, frame).to_channels()
