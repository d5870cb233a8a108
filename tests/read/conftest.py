import pytest


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
