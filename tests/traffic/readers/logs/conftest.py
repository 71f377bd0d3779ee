import pytest

from traffic.readers import read


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def load(*contents, reader=read, **options):
        paths = [folder / f"log{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reader(paths, **options)

    return load
