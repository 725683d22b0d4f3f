import pytest

from nbpkg.results.sharing import without_paths


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ('File "/home/me/secret/op.py", line 3', 'File "…/op.py", line 3'),
        ("see ~/runs/a.json.", "see …/a.json."),
        ("from /data/alice/model and ~/x/y", "from …/model and …/y"),
        ("--load=/data2/alice", "--load=…/alice"),
        ("in /no-such-root/alice/model", "in …/model"),
        ("in /no-such-root/op.py", "in …/op.py"),
        ("<b>/home/张三/模型</b>", "<b>…/模型</b>"),
        ("file:///home/me/secret/op.py", "file://…/op.py"),
        ("PATH=/opt/a/bin:/usr/b/sbin", "PATH=…/bin:…/sbin"),
    ],
)
def test_private_paths_are_cut(text, shared):
    assert without_paths(text) == shared


@pytest.mark.parametrize(
    "text",
    [
        "tokens /s/card, or tokens /s/card.",
        "bytes /token/layer/card",
        "total /count/2",
        "a /b/c",
        "a/b/c, 1/2/3, 1 /2/3.5 and (a + b)/data/2",
        "https://example.org/a/b and https://example.org/?file=/data/a/b.py#/home/x",
        r"s/old/new/g, /ab+c/gi, ^/api/v1/users$ and \d+/data/.*/home/x",
        "<b>x</b><br/><i>y</i>",
        "./data/a/b.py, ../data/a/b.py and {root}/data/b.py",
        "data:image/png;base64,AA+/data/x/y==",
        "/" + "x" * 300 + "/y",
    ],
)
def test_ordinary_text_stays(text):
    assert without_paths(text) == text


def test_the_name_of_the_home_folder_never_shows(monkeypatch):
    monkeypatch.setenv("HOME", "/people/Ann Lee")
    assert without_paths("/people/Ann Lee, file:///people/Ann Lee/runs/a") == "~, file://…/a"
