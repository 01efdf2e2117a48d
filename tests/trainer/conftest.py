import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """As on the ranks, so that results can be compared bit for bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def documents(tmp_path):
    """--data-path for many short documents, so that a sample holds several ends."""
    path = tmp_path / "short.jsonl"
    path.write_text("".join(f'{{"text": "{str(n * n) * (1 + n % 3)}"}}\n' for n in range(600)))
    return f"--data-path {path}"
