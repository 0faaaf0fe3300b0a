"""The HTTP endpoints of a workspace. They identify scenes, previews and jobs by number, never by file path.

The query parameter ``moment`` is a timestamp in seconds.
"""

from fractions import Fraction
from typing import Any

from flask import Blueprint, Response, abort, current_app, g, request, send_file

from realatm.media.aspect import resample_to_square_pixels
from realatm.media.frame import Frame
from realatm.media.image import png
from realatm.media.info import ignore_message
from realatm.pipeline.contact_sheet import convert_for_display, render_verification_sheet
from realatm.ui.jobs import Job
from realatm.ui.options import JobOptions, get_output_suffixes, parse_amount, parse_number_field
from realatm.ui.workspace import Scene, Workspace

JsonObject = dict[str, Any]
blueprint = Blueprint("workspace", __name__, url_prefix="/workspaces/<key>")


@blueprint.url_value_preprocessor
def _resolve_workspace_key(_: str | None, url_values: dict[str, Any] | None) -> None:
    """Store the workspace for the URL's ``key`` in ``g.workspace``, or respond with 404."""
    assert url_values is not None
    g.workspace = current_app.config["WORKSPACES"].get(url_values.pop("key"))
    if g.workspace is None:
        abort(404, "this URL is from an earlier run of realatm ui; open the URL printed in the terminal")


def _get_workspace() -> Workspace:
    return g.workspace


def _get_item_or_404[T](items: list[T], index: int) -> T:
    """Return ``items[index]``, or respond with 404 if ``index`` is out of range."""
    return items[index] if index < len(items) else abort(404)


def _get_scene_and_options(scene_index: int) -> tuple[Scene, JobOptions]:
    """Return the scene at ``scene_index``, and the job options that the request's query parameters specify."""
    scene = _get_item_or_404(_get_workspace().scenes, scene_index)
    return scene, _get_workspace().default_options.with_fields(request.args, scene.source)


def _parse_timestamp_parameter() -> float:
    """Return the request's ``moment`` parameter in seconds, or 0 if it is missing."""
    return parse_number_field(request.args, "moment", 0.0)


def _make_png_response(frame: Frame, pixel_aspect_ratio: Fraction | None = None) -> Response:
    """Return ``frame`` as a PNG response for display, resampled from ``pixel_aspect_ratio`` to square pixels."""
    display_frame = resample_to_square_pixels(convert_for_display(frame), pixel_aspect_ratio, ignore_message)
    return Response(png.encode_frame(display_frame), mimetype="image/png")


def _serialize_job(job: Job) -> JsonObject:
    """Return the JSON description of ``job``.

    Its keys are ``name`` (of the output file), ``state``, ``done`` and ``total`` (frame counts), ``pass`` (a still's
    pass number, otherwise None), ``secondsLeft`` and ``notes``.
    """
    return {
        "name": job.output_path.name,
        "state": job.state,
        "done": job.completed_frame_count,
        "total": job.total_frame_count,
        "pass": job.pass_count if job.options.restoration.still else None,
        "secondsLeft": job.remaining_seconds,
        "notes": [_get_workspace().strip_temporary_paths(note) for note in job.notes],
    }


@blueprint.get("/")
def describe_workspace() -> JsonObject:
    """Return the scene names as ``scenes``, the selectable ``models``, and the default ``model`` (empty if unset)."""
    workspace = _get_workspace()
    return {
        "scenes": [str(scene.display_path) for scene in workspace.scenes],
        "models": workspace.default_options.models,
        "model": workspace.default_options.restoration.model or "",
    }


@blueprint.post("/scenes")
def upload_file() -> JsonObject:
    """Save the request body under the file name in the query parameter ``name``, and add it as a scene.

    Return the updated result of :func:`describe_workspace`.
    """
    _get_workspace().add_upload(request.args["name"], request.stream)
    return describe_workspace()


@blueprint.get("/scenes/<int:scene_index>")
def describe_scene(scene_index: int) -> JsonObject:
    """Return the JSON description of the scene at ``scene_index``.

    Its keys are ``width`` and ``height`` (pixels), ``isClip``, ``rate`` (frames per second), ``lastMoment`` (the last
    timestamp in seconds), and ``formats`` (the output suffixes for a ``video`` and for a ``still``).
    """
    scene = _get_item_or_404(_get_workspace().scenes, scene_index)
    source = scene.source
    height, width = scene.read_frame(0.0).pixels.shape[:2]
    return {
        "width": width,
        "height": height,
        "isClip": source.is_clip,
        "rate": float(source.info.frame_rate),
        "lastMoment": scene.last_timestamp,
        "formats": {
            "video": get_output_suffixes(source, still=False),
            "still": get_output_suffixes(source, still=True),
        },
    }


@blueprint.get("/scenes/<int:scene_index>/frame")
def get_scene_frame(scene_index: int) -> Response:
    """Return the frame of scene ``scene_index`` at the query parameter ``moment`` (seconds) as a PNG."""
    scene = _get_item_or_404(_get_workspace().scenes, scene_index)
    return _make_png_response(scene.read_frame(_parse_timestamp_parameter()), scene.source.info.pixel_aspect_ratio)


@blueprint.get("/scenes/<int:scene_index>/command")
def get_shell_command(scene_index: int) -> JsonObject:
    """Return, under the key ``command``, the ``realatm restore`` command line for the scene and query parameters."""
    scene, options = _get_scene_and_options(scene_index)
    return {"command": options.format_command(scene.source, scene.display_path)}


@blueprint.post("/scenes/<int:scene_index>/previews")
def create_preview(scene_index: int) -> JsonObject:
    """Compute a preview of scene ``scene_index`` at the query parameter ``moment``, and return its JSON description.

    Its keys are ``number`` (the preview ID), ``length`` (the frame count), ``moment`` (the selected frame's index), and
    ``exact`` (whether the frames equal those of a full run).
    """
    preview_id = _get_workspace().create_preview(*_get_scene_and_options(scene_index), _parse_timestamp_parameter())
    preview = _get_workspace().get_preview(preview_id)
    return {
        "number": preview_id,
        "length": len(preview.frames),
        "moment": preview.selected_index,
        "exact": preview.matches_full_run,
    }


@blueprint.get("/previews/<int:preview_id>/before/<int:frame_index>")
def get_input_frame(preview_id: int, frame_index: int) -> Response:
    """Return input frame ``frame_index`` of the preview ``preview_id`` as a PNG."""
    workspace = _get_workspace()
    frame = _get_item_or_404(workspace.get_preview(preview_id).frames, frame_index).frame
    return _make_png_response(frame, workspace.preview_pixel_aspect_ratio)


@blueprint.get("/previews/<int:preview_id>/after/<int:frame_index>")
def get_restored_frame(preview_id: int, frame_index: int) -> Response:
    """Return frame ``frame_index`` of preview ``preview_id``, as a PNG.

    The query's ``strength`` sets the restoration's ``amount``.
    """
    workspace = _get_workspace()
    preview = workspace.get_preview(preview_id)
    _get_item_or_404(preview.frames, frame_index)
    frame = workspace.executor.submit(preview.get_restored_frame, frame_index, parse_amount(request.args)).result()
    return _make_png_response(frame, workspace.preview_pixel_aspect_ratio)


@blueprint.get("/previews/<int:preview_id>/check")
def get_verification_sheet(preview_id: int) -> Response:
    """Return the split-half verification sheet of the still preview ``preview_id`` as a PNG."""
    workspace = _get_workspace()
    preview = workspace.get_preview(preview_id)
    verification = workspace.executor.submit(preview.verify_still, parse_amount(request.args)).result()
    return _make_png_response(render_verification_sheet(*verification, workspace.preview_pixel_aspect_ratio))


@blueprint.get("/previews/<int:preview_id>/report")
def get_preview_report(preview_id: int) -> JsonObject:
    """Return, under the key ``report``, the one-line report of preview ``preview_id`` at the query's ``strength``."""
    preview = _get_workspace().get_preview(preview_id)
    return {"report": _get_workspace().executor.submit(preview.format_report, parse_amount(request.args)).result()}


@blueprint.get("/runs")
def list_jobs() -> list[JsonObject]:
    """Return the :func:`_serialize_job` description of each job, oldest first."""
    return list(map(_serialize_job, _get_workspace().jobs))


@blueprint.post("/scenes/<int:scene_index>/runs")
def start_job(scene_index: int) -> list[JsonObject]:
    """Queue a restoration of scene ``scene_index`` with the query's options, and return the updated job list."""
    _get_workspace().start_job(*_get_scene_and_options(scene_index))
    return list_jobs()


@blueprint.post("/runs/<int:job_index>/cancel")
def cancel_job(job_index: int) -> list[JsonObject]:
    """Request the cancellation of the job at ``job_index``, and return the job list."""
    _get_item_or_404(_get_workspace().jobs, job_index).cancellation.set()
    return list_jobs()


@blueprint.get("/runs/<int:job_index>/result")
def download_output(job_index: int) -> Response:
    """Return the output file of job ``job_index`` as an attachment, or respond with 404 unless it has succeeded."""
    job = _get_item_or_404(_get_workspace().jobs, job_index)
    if job.state != "done":
        abort(404)
    return send_file(job.output_path, as_attachment=True, etag=False)
