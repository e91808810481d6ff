"""Read a file of texts with no labels, which need not have the training file's form."""

from dataclasses import replace
from pathlib import Path

from textclf_torch.data import Corpus, ReadOptions
from textclf_torch.data.corpus import concatenate
from textclf_torch.data.readers.request import CHUNK_ROWS
from textclf_torch.data.reading import has_columns, iter_unlabelled
from textclf_torch.data.sources import STDIN, Paths, find_files, name_of
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.row_columns import columns_present
from textclf_torch.settings.data import DataSettings


def read_unlabelled(
    path: Paths, setting: str, data: DataSettings, trained: ReadOptions, other: dict[str, str]
) -> Corpus:
    """Read the texts that `setting` names, with the `other` columns and any that training has."""
    reading = _options_for(find_files(path)[0], data, trained)
    reading = replace(reading, trained_decimals=trained.trained_decimals)
    texts = dict.fromkeys(trained.text_columns[1:] and trained.text_columns, "text")
    optional = columns_present(path, reading, data.row_columns | texts)
    new = concatenate(iter_unlabelled(path, reading, optional | other, CHUNK_ROWS))
    if not any(map(str.strip, new.texts)):
        raise InputError(f"{name_of(path)} has no text. Check `{setting}=`.")
    return new


def _options_for(file: Path, data: DataSettings, trained: ReadOptions) -> ReadOptions:
    """Return the first reading options that find the file's texts: training's, or the defaults."""
    if data.train is None and not data.newsgroups:
        return trained
    text = trained.text
    plain = ReadOptions(encoding=trained.encoding, encoding_errors=trained.encoding_errors)
    candidates = [replace(plain, text=text), plain]
    if data.train and file.suffix == find_files(data.train)[0].suffix:
        if trained.format != "auto" and not trained.columns:
            return trained
        # `columns` names a headerless file's columns, but fits any file, so it is tried last.
        candidates.insert(len(candidates) if trained.columns else 0, trained)
    if file != STDIN and file.is_file():
        with collecting_warnings(shown=False):
            for options in candidates:
                if has_columns(file, options, list(options.text_columns)):
                    return options
    return replace(plain, text=text) if len(trained.text_columns) == 1 else plain
