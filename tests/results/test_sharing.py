import pytest
import torch

import nbpkg
from nbpkg.results.sharing import redact


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ('File "/home/me/secret/op.py", line 3', 'File "…/op.py", line 3'),
        ("see ~/runs/a.json.", "see …/a.json."),
        ("from /data/alice/model and ~/x/y", "from …/model and …/y"),
        ("--load=/data2/ckpt", "--load=…/ckpt"),
        ("in /no-such-root/alice/model", "in …/model"),
        ("in /no-such-root/op.py", "in …/op.py"),
        ("<b>/home/张三/模型</b>", "<b>…/模型</b>"),
        ("file:///home/me/secret/op.py", "file://…/op.py"),
        ("PATH=/opt/a/bin:/usr/b/sbin", "PATH=…/bin:…/sbin"),
        (r"in C:\Users\alice\work\op.py, line 3", "in …/op.py, line 3"),
        (r"'C:\\Users\\Ann Lee\\op.py' or c:/Users/alice", "'…/op.py' or ~"),
        (r"D:\alice\runs and \\server\share\alice\a.csv", "…/runs and …/a.csv"),
        ("file:///C:/Users/alice/a.txt", "file:///…/a.txt"),
        ("cc -I/home/alice/inc -L/data/alice/lib -isystem/home/alice", "cc -I…/inc -L…/lib -isystem~"),
        ("in /home/alice. Or /mnt/c/Users/alice/ or /Users/Ann Lee", "in ~. Or ~/ or ~"),
        ("/data/Ann Lee/my secret runs/a.pt is gone", "…/a.pt is gone"),
        (r"C:\Users\a\OneDrive - Acme (old)\x y\a.pt", "…/a.pt"),
        ("/data/x/run gives 9 tokens/s; /data/x/y and a/b", "…/run gives 9 tokens/s; …/y and a/b"),
        ("--load /data/x/a --save out/b", "--load …/a --save out/b"),
        ("\x1b[32m/home/alice/a.py\x1b[0m and 'a\\n/home/alice/b'", "\x1b[32m…/a.py\x1b[0m and 'a\\n…/b'"),
        ("~alice/x/y and /data/lr=0.1/alice/z", "…/y and …/z"),
        ("git+https://bob:TOKEN@example.org/a@v1", "git+https://***@example.org/a@v1"),
        ("s3://bob:TO/KEN@host/a redis://:p@ss@host", "s3://***@host/a redis://***@host"),
        ("https://h/a?v=1&token=T&amp;api_key=K#top", "https://h/a?v=1&token=***&amp;api_key=***#top"),
        ("找不到/home/alice/a.py，找不到C:\\Users\\alice\\b.py", "找不到…/a.py，找不到…/b.py"),
        ("../../home/alice/a.py", "../..…/a.py"),
        (r"https:\/\/bob:TOKEN@h and https://bob:TOKENaa...", r"https:\/\/***@h and https://***@..."),
        ("jdbc:x://h;user=u;password=P;v=1", "jdbc:x://h;user=u;password=***;v=1"),
        ("url: /get?X-Amz-Signature=S&sig=S (gone)", "url: /get?X-Amz-Signature=***&sig=*** (gone)"),
    ],
)
def test_private_paths_are_cut(text, shared):
    assert redact(text) == shared


@pytest.mark.parametrize(
    "text",
    [
        "tokens /s/card, or tokens /s/card.",
        "bytes /token/layer/card",
        "total /count/2",
        "a /b/c",
        "训练集/验证集/测试集/推理 and http://localhost:8888...",
        "a/b/c, 1/2/3, 1 /2/3.5 and (a + b)/data/2",
        "https://example.org/a/b and https://example.org/?file=/data/a/b.py#/home/x",
        r"s/old/new/g, /ab+c/gi, ^/api/v1/users$ and \d+/data/.*/home/x",
        "<b>x</b><br/><i>y</i>",
        "./data/a/b.py, ../data/a/b.py and {root}/data/b.py",
        "data:image/png;base64,AA+/data/x/y==",
        "model.layers.0.mlp, key=3, token=eos and meta-llama/Llama-2-7b",
        "https://h:8080/@me/a?max_tokens=5&monkey=1 ssh://git@example.org/a",
        r'"Q:\nWhy\nA:\n" (?:\d\w) x:\d\s \\alpha\\beta\\gamma',
        "data:image/png;base64,\n" + "A" * 76 + "\n/data/" + "x/y" * 20,
        "iVBOR++/data/x/yAA/+/data/x/y==",
        "/" + "x" * 300 + "/y",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


def test_the_name_of_the_home_folder_never_shows(monkeypatch):
    monkeypatch.setenv("HOME", "/people/Ann Lee")
    assert redact("/people/Ann Lee, file:///people/Ann Lee/runs/a") == "~, file://…/a"


@pytest.mark.parametrize(
    "piece", ["a", "0.5, ", "/a b", "a://b:", "?a", "&", "\\", "C:\\a ", "-I/", "~a", "/a."]
)
def test_a_long_line_is_no_trouble(piece):
    """In quadratic time, this would take hours."""
    assert redact("=" + piece * 100_000 + " /home/alice").endswith(" ~")


PATHS = ["/home/alice/a/model", "/home/alice/b/model"]
SECRETS = r"https://bob:TOKEN@example.org/a?token=TOKEN from C:\Users\alice\op.py"
BY_PATH = nbpkg.Kernel(
    "by_path", inputs=lambda path: (torch.ones(3), path), reference=lambda x, _: 2 * x, axes={"path": PATHS}
)
GRID = {"path": PATHS}


def test_nothing_private_is_saved_or_exported(tmp_path):
    out, journals = tmp_path / "sweep.json", []

    def failing(x, path):
        journals.append(out.read_bytes())
        raise RuntimeError(SECRETS)

    result = nbpkg.sweep(BY_PATH, implementation=failing, grid=GRID, out=out)
    files = [out, result.to_csv(tmp_path / "a.csv"), result.export(tmp_path / "case") / "case.json"]
    for content in [journals[-1], *(file.read_bytes() for file in files)]:
        assert b"example.org" in content and b"TOKEN" not in content and b"alice" not in content


def test_a_saved_sweep_over_paths_resumes_and_compares(tmp_path):
    def doubling(x, path):
        (tmp_path / path.split("/")[-2]).touch()
        return x + x

    first = nbpkg.sweep(BY_PATH, implementation=doubling, grid={"path": PATHS[1:]}).save(tmp_path / "s.json")
    (tmp_path / "b").unlink()
    whole = nbpkg.sweep(BY_PATH, implementation=doubling, grid=GRID, resume=first)
    assert (tmp_path / "a").exists() and not (tmp_path / "b").exists()
    assert whole.table.path.tolist() == PATHS
    assert nbpkg.load(first).compare(whole).change.tolist() == ["still passing", "unpaired"]
    assert whole.compare(nbpkg.load(whole.save(first))).change.tolist() == ["still passing"] * 2
