"""Turns a request into a run. The modules of each source are imported only if the request needs them."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from occfm_worker.backtest.candidates import with_candidates
from occfm_worker.backtest.request import BacktestRequest
from occfm_worker.backtest.run import Run, SourceRun
from occfm_worker.backtest.source import RecordSource, SourceInfo
from occfm_worker.errors import UsageError
from occfm_worker.formats.export import export_folder
from occfm_worker.settings.engine import MODEL, ExplainSettings, GuardSettings, LabelSettings
from occfm_worker.settings.root import Settings, load_settings

if TYPE_CHECKING:
    from occfm_worker.backtest.sources.ranges import OffsetRange
    from occfm_worker.shard.admin.warm_start import WarmStart


def prepare(request: BacktestRequest) -> Run:
    """Opens the file, export, range of topics or journal that a request names, with an engine for it."""
    if request.data:
        folder = _export_folder(request)
        return _export_run(request, folder) if folder else _source_run(request, *_open_file(request))

    settings = _settings(request)
    if request.journal:
        from occfm_worker.backtest.sources.journal import JournalRun

        return JournalRun(settings, _shard(request, settings), request.checkpoint)

    from occfm_worker.backtest.sources.topics import TopicSource

    if request.checkpoint is not None and request.start is None:
        request = _after_checkpoint(request, settings)
    topics = TopicSource(
        settings, request.start, request.end, with_copies=bool(request.predictions or request.export)
    )
    return _source_run(request, topics, settings, topics.ranges["features"])


def _after_checkpoint(request: BacktestRequest, settings: Settings) -> BacktestRequest:
    """The request for just the events that its checkpoint has not seen, which would flatter the model."""
    from occfm_worker.backtest.checkpoints import find_checkpoint, first_unseen
    from occfm_worker.store.store import CheckpointStore

    store = CheckpointStore(settings.checkpoint, settings.application, _shard(request, settings))
    manifest = find_checkpoint(store, request.checkpoint or "")
    # A running worker may write a later one before the model is read.
    return replace(request, checkpoint=str(manifest.version), start=first_unseen(manifest, settings))


def _settings(
    request: BacktestRequest, *, before: list[str] | None = None, after: list[str] | None = None
) -> Settings:
    """The user's overrides win over those in `before`, and lose to those in `after`."""
    task = [f"task={request.data_options.task}"] if request.data_options.task else []
    return load_settings(request.config, [*(before or []), *request.overrides, *task, *(after or [])])


def _open_file(request: BacktestRequest) -> tuple[RecordSource, Settings]:
    from occfm_worker.backtest.sources.files import FileSource
    from occfm_worker.datafiles.reader import open_data

    options = request.data_options
    if _asks_for_inline(request) and options.label_time is None and options.label_delay is None:
        options = replace(options, label_delay=0)
    # The file decides the labels' mode later. Until then, this is the one that goes with any task.
    asked = _settings(request, after=["labels.mode=inline"])
    if "task" in asked.model_fields_set:
        options = replace(options, task=asked.task)
    data = open_data(request.sources, options, asked.input)
    delay = data.timeline.label_delay(default=0)
    labels = _label_settings(request, delay, data.label_mode)
    source = FileSource(data, delay, labels)
    settings = _settings(request, after=source.overrides)
    source.note_decisions(settings.labels)
    source.info.copies = settings.output.copy if request.predictions else ()
    return source, settings


def _set_keys(request: BacktestRequest) -> set[str]:
    return {override.partition("=")[0].strip() for override in request.overrides}


def _asked_labels(request: BacktestRequest) -> LabelSettings:
    return load_settings(request.config, [*request.overrides, "task=classification"]).labels


def _asks_for_inline(request: BacktestRequest) -> bool:
    return "labels.mode" in _set_keys(request) and _asked_labels(request).mode == "inline"


def _label_settings(request: BacktestRequest, delay: int | None, mode_of_file: str) -> LabelSettings:
    """The user's label settings, as far as they apply to a file.

    A settings file's mode and window are in real time, which only a file with label times has. For any other
    file, only a mode that is given with `--set` counts.
    """
    set_keys = _set_keys(request)
    labels = _asked_labels(request)
    if _asks_for_inline(request) and delay != 0:
        raise UsageError("--set labels.mode=inline gives each label with its event, so none can come late")
    if delay is None:
        is_chosen = "mode" in labels.model_fields_set and labels.mode != "inline"
        return labels if is_chosen else labels.model_copy(update={"mode": mode_of_file})
    if "labels.window" in set_keys:
        raise UsageError("--set labels.window needs --label-time; --label-delay gives a delay in events")
    return LabelSettings(mode=labels.mode if "labels.mode" in set_keys else "explicit")


def _export_folder(request: BacktestRequest) -> Path | None:
    """The export that `--data` names, or None if it names data files."""
    folders = [folder for folder in map(export_folder, request.local_sources) if folder]
    if not folders:
        return None
    if len(set(folders)) > 1 or len(folders) < len(request.sources):
        raise UsageError("an export is a whole run, so no other --data can go with it")
    return folders[0]


def _export_run(request: BacktestRequest, folder: Path) -> SourceRun:
    from occfm_worker.backtest.sources.export_reader import ExportSource

    request.refuse_file_flags("an export has its own fields and times")
    source = ExportSource(folder)
    settings = _settings(request, before=[] if request.config else source.overrides())
    task = source.settings.get("task")
    mode = source.settings.get("labels.mode")
    if settings.task != task or settings.labels.mode != mode:
        raise UsageError(
            f"{folder} was decoded for task = {task} and labels.mode = {mode}, and cannot serve others"
        )
    if (request.by or settings.metrics.segments) and not source.has_values:
        source.info.warnings.append(
            "The export holds no values, so hashes name the segments. To keep values, export with "
            "--set explain.names=2000."
        )
    run = _source_run(request, source, settings)
    source.fill(run.engine.monitors.fields)
    return run


def _source_run(
    request: BacktestRequest,
    source: RecordSource,
    settings: Settings,
    event_range: "OffsetRange | None" = None,
) -> SourceRun:
    """`event_range` is the part of the features topic that the source reads, if it reads topics."""
    settings = with_candidates(settings, request.compare, request.sweep)
    settings = _with_monitors(request, settings, from_topics=event_range is not None)
    settings, starts = _warm_starts(request, settings, source.info, event_range)
    if MODEL in starts:
        source.info.warnings.append(
            "Only the model and its copies start warm. The others start from nothing."
        )
        if request.data:
            source.info.position = source.info.position or starts[MODEL].position
    source.info.needs_fields = bool(request.save_model or request.export) or _needs_fields(settings)
    if request.export:
        from occfm_worker.backtest.sources.export_writer import ExportingSource

        source = ExportingSource(source, request.export, settings, lambda: run.engine.monitors.fields)
    run = SourceRun(
        source,
        settings,
        starts=starts,
        optimal=request.optimal,
        cache=settings.checkpoint.cache,
        by=request.by,
    )
    return run


def _with_monitors(request: BacktestRequest, settings: Settings, *, from_topics: bool) -> Settings:
    """Adds the segments of `--by`. Names and the guard take time, so they run only where they are of use."""
    segments = tuple(dict.fromkeys((*settings.metrics.segments, *request.by)))
    changes: dict[str, object] = {"metrics": settings.metrics.model_copy(update={"segments": segments})}
    if not (request.save_model or request.export):
        changes["explain"] = ExplainSettings(names=0)
    if not from_topics and "guard" not in settings.model_fields_set:
        changes["guard"] = GuardSettings(action="off")
    return settings.model_copy(update=changes)


def _needs_fields(settings: Settings) -> bool:
    learners = (settings.model, *settings.challengers.values())
    return bool(
        settings.metrics.segments
        or settings.guard.action != "off"
        or any(learner.ignore for learner in learners)
    )


def _warm_starts(
    request: BacktestRequest, settings: Settings, info: SourceInfo, event_range: "OffsetRange | None"
) -> tuple[Settings, "dict[str, WarmStart]"]:
    """The warm starts by learner, and the settings with `--checkpoint` as the model's `warm_start`."""
    learners = (settings.model, *settings.challengers.values())
    if request.checkpoint is None and not any(learner.warm_start for learner in learners):
        return settings, {}
    from occfm_worker.backtest.checkpoints import checkpoint_model, has_seen
    from occfm_worker.shard.admin.warm_start import WarmStart, warm_starts

    starts = {}
    if request.checkpoint is not None:
        manifest, model = checkpoint_model(settings, _shard(request, settings), request.checkpoint)
        if event_range and has_seen(manifest, *event_range):
            info.warnings.append(
                f"Checkpoint {manifest.version} has already seen some of this range, so the model will look "
                "better than it is. Choose an older checkpoint or a later --from."
            )
        starts[MODEL] = WarmStart(settings, MODEL, model, "the checkpoint")
        # As a setting, it shows in the report and goes into an export.
        model_settings = settings.model.model_copy(update={"warm_start": manifest.model_url})
        settings = settings.model_copy(update={"model": model_settings})
    for name in warm_starts(settings):
        if name not in starts:
            starts[name] = WarmStart(settings, name)
    return settings, starts


def _shard(request: BacktestRequest, settings: Settings) -> int:
    if request.shard >= settings.shards:
        raise UsageError(f"--shard {request.shard} does not exist: the last is {settings.shards - 1}")
    return request.shard
