"""The predict command: label the input files into one table, or into a folder of tables.

When the output is a folder, each input file is called a shard and gets an output file of its own. A
second run skips the shards that are done. Under torchrun, the shards are divided among the
processes, which are called ranks.
"""

import os
from contextlib import nullcontext, suppress
from pathlib import Path, PurePath
from typing import Any

from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.data.open_files import STDIN, open_binary, split_compression
from textclf_torch.data.readers.formats import READERS
from textclf_torch.data.remote import RemotePath, as_path, fixed_part
from textclf_torch.data.sources import (
    find_files,
    find_paths,
    holds_json_lines,
    is_empty,
    is_saved_dataset,
    walk,
    without_side_files,
)
from textclf_torch.data.writers import TableFormat, format_of
from textclf_torch.errors import InputError
from textclf_torch.model.files import find_model
from textclf_torch.runs.messages import USER_ERRORS, describe_error
from textclf_torch.runs.prediction.labeller import Labeller, LabellingCounts, write_table
from textclf_torch.runs.prediction.outputs import (
    RECORDS,
    FolderInUseError,
    InputShard,
    OutputFile,
    OutputFolder,
    describe_job,
    refuse_protected,
    writing_single_output,
)
from textclf_torch.runs.rows.sources import accepts_tables
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.declaration import required
from textclf_torch.settings.run_config import RunConfig

# The format of a shard's output, by the format of the shard. Any other format gives CSV.
_OUTPUT_FORMATS = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "wet"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "tsv": "tsv",
}
# A rank that has finished its shards waits this long for the other ranks.
_PATIENCE_SECONDS = 7 * 24 * 3600


@accepts_tables
def predict(
    model: Any = None, input: Any = None, output: Any = None, **settings: Any
) -> LabellingCounts:
    """Label files of any size with a saved model. For rows in memory, see `predict_table`.

    Parameters
    ----------
    model : path
        A training run's folder, or the model/ folder inside it.
    input : path, URL, list of them, or table
        The texts to label. "-" reads lines from standard input.
    output : path or URL, optional
        A .csv, .tsv, .jsonl, .parquet, .arrow or .xlsx file. By default, CSV goes to standard
        output. If this is a folder, which exists or ends in "/", each input file gets an output
        file in it, and a second call skips the files that are done. An existing file is replaced
        only if it is an earlier output that nobody has edited, unless `overwrite=True`.
    **settings
        The command's other settings, as in `keep_columns=True, top_k=3, min_confidence=0.8`.

    Examples
    --------
    >>> predict("outputs/tickets", "tickets.csv", "labelled.csv").rows
    1100
    >>> predict("outputs/tickets", "tick*.csv", "billing/", keep="billing").shards
    1
    """
    config = RunConfig.of("predict", settings | {"model": model, "input": input, "output": output})
    find_model(config.saved.folder)  # Report a wrong path before anything slow happens.
    source = required(config.predict.input, "input", "FILE")
    output = config.predict.output
    if output in (None, "-"):
        return _label_into_table(source, None, config)
    target = as_path(output)
    if output.endswith(("/", os.sep)) or target.is_dir():
        return _label_into_folder(source, target, config)
    return _label_into_table(source, target, config)


def _label_into_table(
    source: str | list[str], target: Path | None, config: RunConfig
) -> LabellingCounts:
    """Label all the input files into the one file `target`, or to standard output if it is None."""
    files = find_files(source)
    if target is not None:
        refuse_protected(files, target)
    format = format_of(target) if target else TableFormat()
    labeller = Labeller(load_text_model(config.saved), config)
    overwrite = config.predict.overwrite
    with writing_single_output(target, overwrite) if target else nullcontext() as draft:
        write_table(labeller, files, draft, format)
    return labeller.report()


def _label_into_folder(source: str | list[str], folder: Path, config: RunConfig) -> LabellingCounts:
    """Label each of this rank's shards into its own file in `folder`, skipping those already done.

    A shard that fails does not stop the others. InputError names the failed shards at the end.
    """
    if folder.is_file():
        raise InputError(
            f"{format_setting('output', f'{folder}/')} ends in a slash, but {folder} is a file. "
            "Choose a folder."
        )
    shards = _find_shards(source, folder, config.reading.format)
    refuse_protected([], folder / RECORDS / "job")
    # A model's folder is refused now, before the job's records are written into it.
    refuse_protected([], folder / shards[0].output.path.name)
    rank, n_ranks = _rank_and_count()
    if config.saved.device == "cuda":
        _use_own_gpu()
    labeller = Labeller(load_text_model(config.saved), config)
    if config.saved.device == "auto" and labeller.model.encoder_block:
        _use_own_gpu()

    outputs = OutputFolder(folder, describe_job(config), config.predict.overwrite)
    own_shards = shards[rank::n_ranks]
    n_skipped = 0
    failed = []
    with outputs.claimed(rank):
        if rank == 0:
            outputs.set_aside_duplicates(shards)
        for shard in own_shards:
            try:
                if outputs.is_done(shard):
                    n_skipped += 1
                    continue
                refuse_protected([shard.file], shard.output.path)
                with outputs.writing(shard) as draft:
                    _label_shard(labeller, shard, draft)
            except FolderInUseError:
                raise
            except USER_ERRORS as error:
                failed.append(str(shard.file))
                warn(f"The shard {shard.file} failed: {describe_error(error)}")

    if len(own_shards) < len(shards) and "TORCHELASTIC_RUN_ID" not in os.environ:
        warn(
            f"The environment sets RANK={rank} and WORLD_SIZE={n_ranks}, so this process labels "
            f"only {len(own_shards):,} of the {len(shards):,} shards. Unset both to label them all."
        )
    counts = labeller.report()._replace(shards=len(own_shards) - n_skipped, skipped=n_skipped)
    if failed := _failures_of_all_ranks(failed):
        raise InputError(
            f"{len(failed):,} of {count_of(len(shards), 'shard')} failed: {listing(failed, 10)}. "
            f"The warnings say why. The other {len(shards) - len(failed):,} are done, and will be "
            "skipped when you run this command again."
        )
    return counts


def _label_shard(labeller: Labeller, shard: InputShard, draft: Path) -> None:
    """Write one shard's predictions to `draft`. An empty shard gets an output with no rows."""
    if is_empty(shard.file):
        warn(f"The shard {shard.file} is empty, so its output has no rows.")
        if shard.format.is_typed:
            write_table(labeller, [], draft, shard.format)
        else:
            with open_binary(draft, "wb", shard.format.compression) as stream:
                stream.write(b"")
    elif not shard.file.stat().st_size:
        raise InputError(
            "The file has 0 bytes, but even an empty compressed file has a header. It was probably "
            "cut off while it was written or copied, so fetch it again or delete it."
        )
    else:
        write_table(labeller, [shard.file], draft, shard.format, is_shard=True)


def _find_shards(source: str | list[str], folder: Path, format: str) -> list[InputShard]:
    """List the input files, and choose the path of each file's output in `folder`.

    The outputs mirror the inputs' layout below their common root: with `input="in/*/*.csv"`,
    in/x/a.csv goes to x/a.csv in `folder`. The root comes from the pattern and not from its
    matches, so that the outputs keep their names when more files are added.
    """
    files: dict[PurePath, Path] = {}
    roots = []
    for name in [source] if isinstance(source, str) else source or [""]:
        path = as_path(name)
        matches = find_paths(path if isinstance(path, RemotePath) else name)
        is_pattern = matches != [path]
        if is_pattern:
            roots.append(_absolute(fixed_part(str(path))))
        elif path.is_dir():
            roots.append(_absolute(path))
        files |= {_absolute(file): file for match in matches for file in _files_in(match)}
    root = os.path.commonpath([*roots, *(place.parent for place in files)])

    shards: dict[str, InputShard] = {}
    output_root = _absolute(folder)
    for place, file in files.items():
        is_in_folder = place.is_relative_to(output_root)
        if is_in_folder and OutputFile(folder, place.relative_to(output_root)).records():
            continue  # The pattern also matches this output of an earlier run.
        name, output_format = _output_name_and_format(file, format)
        relative = place.relative_to(root).with_name(name)
        shard = InputShard(file, OutputFile(folder, relative), output_format)
        # Some file systems ignore case, so names that differ only in case would collide.
        other = shards.setdefault(str(relative).casefold(), shard)
        if other is not shard:
            raise InputError(
                f"The inputs {other.file} and {file} would have the same output file. Rename one."
            )
        if output_root / relative in files and not shard.output.records():
            output = format_setting("output", f"{folder}/")
            raise InputError(f"{output} would overwrite the input. Choose another folder.")
    if not shards:
        raise InputError(
            f"`input` has no file to label. Earlier outputs in {folder} do not count as input."
        )
    return list(shards.values())


def _files_in(path: Path) -> list[Path]:
    """Return a folder's data files, without hidden files or READMEs. A file gives just itself."""
    if path.is_dir():
        files = sorted(walk(path), key=lambda file: _absolute(file).parts)
        if is_saved_dataset(path):
            return [file for file in files if file.suffix == ".arrow"]
        return without_side_files(files, path)
    if path == STDIN or (path.exists() and not path.is_file()):
        raise InputError(
            f"The input {path} is a pipe, but a folder as `output` needs files as input. Give a "
            "single file as `output`."
        )
    return [path]


def _absolute(path: Path | str) -> PurePath:
    """Return a path or a URL as an absolute path for comparing: s3://b/a.csv is /s3/b/a.csv."""
    scheme, is_url, rest = str(path).partition("://")
    return PurePath(
        os.path.normpath(f"/{scheme}/{rest.partition('?')[0]}") if is_url else os.path.abspath(path)
    )


def _output_name_and_format(file: Path, format: str) -> tuple[str, TableFormat]:
    """Return the file name and the format of a shard's output.

    `format` is the input format that the user set, or "auto". If we can write the shard's own
    format, the name stays the same. Otherwise it gains a suffix: notes.txt.gz to notes.txt.csv.gz.
    """
    stem, compression = split_compression(file.name)
    suffix = stem.suffix.lower()[1:]
    given = suffix if format == "auto" else format
    # A JSON Lines file is often named .json, or has only a compression suffix, as in part-0.zst.
    has_vague_name = suffix == "json" or suffix not in READERS
    may_be_json = given in ("json", "jsonl", "ndjson") or given not in READERS
    if has_vague_name and may_be_json and (holds_json_lines(file) or is_empty(file)):
        return file.name, TableFormat("jsonl", compression)
    written = _OUTPUT_FORMATS.get(given, "csv")
    if written in ("parquet", "arrow"):
        compression = ""
    keeps_name = suffix not in ("json", "wet") and written in (suffix, _OUTPUT_FORMATS.get(suffix))
    added_suffix = "" if keeps_name else f".{written}"
    return f"{stem}{added_suffix}{compression}", TableFormat(written, compression)


def _rank_and_count() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, from $RANK and $WORLD_SIZE."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if rank in (None, "0") and size in (None, "1"):
        return 0, 1
    if rank and size and rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
        return int(rank), int(size)
    raise InputError(
        f"In the environment, WORLD_SIZE is {size or 'not set'} and RANK is {rank or 'not set'}, "
        "so it is unclear which shards this process should label. Use torchrun, or unset both."
    )


def _use_own_gpu() -> None:
    """Under torchrun, select a GPU by $LOCAL_RANK, so that the ranks spread over the GPUs."""
    if "LOCAL_RANK" in os.environ:
        import torch

        if torch.cuda.is_available():
            # A GPU that does not work is reported later, when the model first uses it.
            with suppress(RuntimeError):
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _failures_of_all_ranks(failed: list[str]) -> list[str]:
    """Wait until every rank has finished, and return the names of all the ranks' failed shards.

    A rank must not exit with an error any earlier, because torchrun would then stop the others.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return failed
    from textclf_torch._core.device import Ranks
    from textclf_torch.runs.training.process_group import process_group

    world = Ranks.world()
    has_group = os.environ.get("WORLD_SIZE") == str(world.size)
    with nullcontext(world) if has_group else process_group("cpu", _PATIENCE_SECONDS) as ranks:
        return sorted(name for names in ranks.gather(failed) for name in names)
