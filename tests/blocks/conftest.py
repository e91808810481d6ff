from tests.cli.conftest import _in_an_empty_folder, run, sample, train, write_csv  # noqa: F401
