"""Label each input file into an output of its own. Under torchrun, the ranks share the files."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path, PurePath

from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.data.compression import open_binary, split_compression
from textclf_torch.data.readers.formats import READERS
from textclf_torch.data.remote import RemotePath, as_path, fixed_part
from textclf_torch.data.shard_folders import (
    holds_json_lines,
    is_empty,
    is_saved_dataset,
    walk,
    without_side_files,
)
from textclf_torch.data.sources import STDIN, find_paths
from textclf_torch.data.writers import TableFormat
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import USER_ERRORS, describe_error
from textclf_torch.runs.prediction.labeller import Labeller, RowCounts
from textclf_torch.runs.prediction.output_file import RECORDS, OutputFile, refuse_protected
from textclf_torch.runs.prediction.output_folder import (
    FolderInUseError,
    InputShard,
    OutputFolder,
    describe_job,
)
from textclf_torch.runs.prediction.table import write_table
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.run_config import RunConfig

# The format of the output for each format of input. Any other format gives CSV.
_OUTPUT_FORMATS = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "wet"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    "tsv": "tsv",
}
# A rank that has finished waits this long for the others.
_PATIENCE_SECONDS = 7 * 24 * 3600


def label_shards(source: str | list[str], folder: Path, config: RunConfig) -> RowCounts:
    """Label this rank's shards that are not done. If any fails, raise once the rest are done."""
    if folder.is_file():
        raise InputError(f"{format_setting('output', f'{folder}/')} is a file. Choose a folder.")
    shards = _find_shards(source, folder, config.reading.format)
    refuse_protected([], folder / RECORDS / "job")
    rank, n_ranks = _rank_and_count()
    if config.saved.device == "cuda":
        _use_own_gpu()
    labeller = Labeller(load_text_model(config.saved), config)
    if config.saved.device == "auto" and labeller.model.encoder_block:
        _use_own_gpu()
    outputs = OutputFolder(folder, describe_job(config), config.predict.overwrite)
    own, n_skipped, failed = shards[rank::n_ranks], 0, []
    with outputs.claimed(rank):
        if rank == 0:
            outputs.tidy(shards)
        for shard in own:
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
    if len(own) < len(shards) and "TORCHELASTIC_RUN_ID" not in os.environ:
        warn(
            f"RANK={rank} and WORLD_SIZE={n_ranks} are set, so this process labels only "
            f"{len(own):,} of the {len(shards):,} shards. Unset both to label them all."
        )
    counts = labeller.report()._replace(shards=len(own) - n_skipped, skipped=n_skipped)
    if failed := _failures_of_all_ranks(failed):
        raise InputError(
            f"{len(failed):,} of {count_of(len(shards), 'shard')} failed: {listing(failed, 10)}. "
            f"The warnings say why. The other {len(shards) - len(failed):,} are done, and running "
            "this again skips them."
        )
    return counts


def _rank_and_count() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, which a launcher always sets together."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if rank in (None, "0") and size in (None, "1"):
        return 0, 1
    if rank and size and rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
        return int(rank), int(size)
    raise InputError(
        f"In the environment, WORLD_SIZE is {size or 'not set'} and RANK is {rank or 'not set'}, "
        "so it is unclear which shards this process should label. Use torchrun, or unset both."
    )


def _label_shard(labeller: Labeller, shard: InputShard, draft: Path) -> None:
    if not is_empty(shard.file):
        if not shard.file.stat().st_size:
            raise InputError("It has no bytes, so it is not a whole compressed file.")
        write_table(labeller, [shard.file], draft, shard.format, is_shard=True)
        return
    warn(f"The shard {shard.file} is empty, so its output has no rows.")
    if shard.format.name in ("parquet", "arrow"):
        write_table(labeller, [], draft, shard.format)
    else:
        with open_binary(draft, "wb", shard.format.compression) as stream:
            stream.write(b"")


def _find_shards(source: str | list[str], folder: Path, format: str) -> list[InputShard]:
    """Name each output by its file's path below the folder that all the sources share.

    That folder comes from the sources as given, so new matches of a glob change no earlier name.
    """
    files: dict[PurePath, Path] = {}
    roots = []
    for name in [source] if isinstance(source, str) else source or [""]:
        path = as_path(name)
        found = find_paths(path if isinstance(path, RemotePath) else name)
        if found != [path]:
            roots.append(_place(fixed_part(str(path))))
        elif path.is_dir():
            roots.append(_place(path))
        files |= {_place(file): file for match in found for file in _files_in(match)}
    root = os.path.commonpath([*roots, *(place.parent for place in files)])
    shards: dict[str, InputShard] = {}
    inside = _place(folder)
    for place, file in files.items():
        if place.is_relative_to(inside) and OutputFile(folder, place.relative_to(inside)).records():
            continue  # The pattern matches the outputs of an earlier run.
        name, output_format = _name_and_format(file, format)
        relative = place.relative_to(root).with_name(name)
        shard = InputShard(file, OutputFile(folder, relative), output_format)
        if (other := shards.setdefault(str(relative).casefold(), shard)) is not shard:
            raise InputError(f"{other.file} and {file} would have the same output. Rename one.")
        if inside / relative in files and not shard.output.records():
            output = format_setting("output", f"{folder}/")
            raise InputError(f"{output} would overwrite the input. Choose another folder.")
    if not shards:
        raise InputError(f"`input` has no file to label, apart from any outputs in {folder}.")
    return list(shards.values())


def _files_in(path: Path) -> list[Path]:
    """Return a file, or a folder's files without hidden ones and side files such as a README."""
    if path.is_dir():
        files = sorted(walk(path), key=_place)
        if is_saved_dataset(path):
            return [file for file in files if file.suffix == ".arrow"]
        return without_side_files(files, path)
    if path == STDIN or (path.exists() and not path.is_file()):
        raise InputError(f"{path} is a pipe, which has no shards. Give a file as `output`.")
    return [path]


def _place(path: Path | str) -> PurePath:
    """Return an absolute path. A URL's scheme becomes its first folder."""
    scheme, is_url, rest = str(path).partition("://")
    return PurePath(os.path.normpath(f"/{scheme}/{rest}") if is_url else os.path.abspath(path))


def _name_and_format(file: Path, format: str) -> tuple[str, TableFormat]:
    """Keep a shard's name if its format can be written, or else add the suffix of one that can."""
    stem, compression = split_compression(file.name)
    suffix = stem.suffix.lower()[1:]
    given = suffix if format == "auto" else format
    # JSON Lines is often named .json, or has no suffix but that of its compression.
    has_vague_name = suffix == "json" or suffix not in READERS
    may_be_json = given in ("json", "jsonl", "ndjson") or given not in READERS
    if has_vague_name and may_be_json and (holds_json_lines(file) or is_empty(file)):
        return file.name, TableFormat("jsonl", compression)
    written = _OUTPUT_FORMATS.get(given, "csv")
    if written in ("parquet", "arrow"):
        compression = ""
    keeps_name = suffix not in ("json", "wet") and written in (suffix, _OUTPUT_FORMATS.get(suffix))
    name = f"{stem}{'' if keeps_name else '.' + written}{compression}"
    return name, TableFormat(written, compression)


def _use_own_gpu() -> None:
    if "LOCAL_RANK" in os.environ:
        import torch

        if torch.cuda.is_available():
            # A card that does not work is reported when the model first tries it.
            with suppress(RuntimeError):
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _failures_of_all_ranks(failed: list[str]) -> list[str]:
    """Wait for every rank, because torchrun stops them all as soon as one exits with an error."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return failed
    from textclf_torch._core.ranks import Ranks
    from textclf_torch.runs.training.process_group import process_group

    world = Ranks.world()
    joined = os.environ.get("WORLD_SIZE") == str(world.size)
    with nullcontext(world) if joined else process_group("cpu", _PATIENCE_SECONDS) as ranks:
        return sorted(name for names in ranks.gather(failed) for name in names)
