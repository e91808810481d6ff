"""Label each input file into an output of its own. Under torchrun, the ranks share the files."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.data.compression import split_compression
from textclf_torch.data.readers.arrow import is_saved_dataset
from textclf_torch.data.remote import RemotePath, as_path, fixed_part
from textclf_torch.data.sources import STDIN, find_files
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import USER_ERRORS, describe_error
from textclf_torch.runs.prediction.labeller import Labeller, RowCounts
from textclf_torch.runs.prediction.overwriting import refuse_protected
from textclf_torch.runs.prediction.shard_output import ShardOutput, describe_job
from textclf_torch.runs.prediction.table import write_table
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.commands import Values

# The suffix of the output for each format of input. Any other format gives CSV.
_OUTPUT_SUFFIXES = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), ".jsonl"),
    **dict.fromkeys(("parquet", "pq", "arrow", "feather"), ".parquet"),
    "tsv": ".tsv",
}
# A rank that has finished waits this long for the others.
_PATIENCE_SECONDS = 7 * 24 * 3600


class _Shard(NamedTuple):
    file: Path
    output: ShardOutput


def label_shards(
    source: str | list[str], folder: Path, values: Values, names_text: bool
) -> RowCounts:
    """Label this rank's shards that are not done. If any fails, raise once the rest are done."""
    if folder.is_file():
        raise InputError(f"{format_setting('output', f'{folder}/')} is a file. Choose a folder.")
    shards = _find_shards(source, folder, values["format"])
    rank, n_ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if values["device"] == "cuda":
        _use_own_gpu()
    labeller = Labeller(load_text_model(values), values, names_text)
    if values["device"] == "auto" and labeller.model.featurizer("encoder"):
        _use_own_gpu()
    job, own = describe_job(values, names_text), shards[rank::n_ranks]
    n_skipped, failed = 0, []
    for file, output in own:
        try:
            if output.is_done(file, job):
                n_skipped += 1
                continue
            refuse_protected([file], output.path)
            with output.writing(file, job, values["overwrite"]) as draft, output.never_stale():
                if split_compression(file.name)[1] and not file.stat().st_size:
                    raise InputError("It has no bytes, so it is not a whole compressed file.")
                write_table(labeller, [file], draft, is_shard=True)
        except USER_ERRORS as error:
            failed.append(str(file))
            warn(f"The shard {file} failed: {describe_error(error)}")
    counts = labeller.report()._replace(shards=len(own) - n_skipped, skipped=n_skipped)
    if failed := _failures_of_all_ranks(failed):
        raise InputError(
            f"{len(failed):,} of {count_of(len(shards), 'shard')} failed: {listing(failed, 10)}. "
            f"The warnings say why. The other {len(shards) - len(failed):,} are done, and running "
            "this again skips them."
        )
    return counts


def _find_shards(source: str | list[str], folder: Path, format: str) -> list[_Shard]:
    """Name each output by its file's path below the folder that all the sources share.

    That folder comes from the sources as given, so new matches of a glob change no earlier name.
    """
    files: dict[PurePath, Path] = {}
    roots = []
    for name in [source] if isinstance(source, str) else source or [""]:
        path = as_path(name)
        found = find_files(path if isinstance(path, RemotePath) else name)
        if found != [path]:
            roots.append(_place(fixed_part(str(path))))
        elif path.is_dir():
            roots.append(_place(path))
        files |= {_place(file): file for one in found for file in _files_in(one)}
    root = os.path.commonpath([*roots, *(place.parent for place in files)])
    shards: dict[str, _Shard] = {}
    inside = _place(folder)
    for place, file in files.items():
        if place.is_relative_to(inside) and ShardOutput(folder, place.relative_to(inside)).record():
            continue  # The pattern matches the outputs of an earlier run.
        relative = place.relative_to(root).with_name(_output_name(place.name, format))
        shard = _Shard(file, ShardOutput(folder, relative))
        if (other := shards.setdefault(str(relative).casefold(), shard)) is not shard:
            raise InputError(f"{other.file} and {file} would have the same output. Rename one.")
        if inside / relative in files and not shard.output.record():
            output = format_setting("output", f"{folder}/")
            raise InputError(f"{output} would overwrite the input. Choose another folder.")
    if not shards:
        raise InputError(f"`input` has no file to label, apart from any outputs in {folder}.")
    return list(shards.values())


def _files_in(path: Path) -> list[Path]:
    """Return a file, or a folder's files without hidden ones and markers such as _SUCCESS."""
    if path.is_dir():
        if isinstance(path, RemotePath):
            found = (path / "**").matches()
        else:
            found = sorted(path.rglob("*.arrow" if is_saved_dataset(path) else "*"))
        below = ((one, _place(one).relative_to(_place(path)).parts) for one in found)
        return [
            one
            for one, parts in below
            if not one.is_dir() and all(part[0] not in "._" for part in parts)
        ]
    if path == STDIN or (path.exists() and not path.is_file()):
        raise InputError(f"{path} is a pipe, which has no shards. Give a file as `output`.")
    return [path]


def _place(path: Path | str) -> PurePath:
    """Return an absolute path. A URL's scheme becomes its first folder."""
    scheme, is_url, rest = str(path).partition("://")
    return PurePath(os.path.normpath(f"/{scheme}/{rest}") if is_url else os.path.abspath(path))


def _output_name(name: str, format: str) -> str:
    """Keep a shard's name if its format can be written, or else add the suffix of one that can."""
    stem, compression = split_compression(name)
    own = stem.suffix.lower()
    suffix = _OUTPUT_SUFFIXES.get(own[1:] if format == "auto" else format, ".csv")
    if suffix == ".parquet":
        compression = ""
    return f"{stem}{'' if own == suffix else suffix}{compression}"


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
