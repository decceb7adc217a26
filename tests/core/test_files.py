"""Text files in the encodings that people save them in."""

import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows import UsageError
from subflows.agents.attachments.text import from_text
from subflows.core import files

SAMPLES = [
    ("gbk", "这是一个测试文件，包含中文内容。"),  # noqa: RUF001
    ("gbk", "姓名,城市\n张三,北京"),
    ("cp1251", "Это тестовый файл для проверки."),
    ("cp1251", "Привет, мир"),
    ("shift_jis", "これは日本語のテストファイルです。"),
    ("big5", "這是一個測試檔案。包含中文內容。"),
    ("cp949", "이것은 한국어 테스트 파일입니다."),
    ("cp1252", "Le garçon a mangé une crème brûlée, et il a payé “€5” à la fin de la journée."),
    ("cp1252", "The invoice for the month was paid in full, and the price is £12.50 for each of the items."),
    ("iso8859-2", "Wczoraj poszliśmy do sklepu, żeby kupić świeże masło. Są tam również książki."),
    ("cp1250", "Zażółć gęślą jaźń, powiedział wczoraj."),
    ("cp1253", "Καλημέρα σε όλους τους φίλους."),
    ("utf-16", "é 你好"),
    ("utf-8-sig", "é"),
    ("utf-8", "é"),
    ("utf-8", "a+AGE-b +ZeVnLIqe-"),  # also valid UTF-7
    ("utf-8", '<meta charset="windows-1251"> é'),
    ("utf-8", "\x1b[31mFAILED\x1b[0m"),
]


@pytest.mark.anyio
@pytest.mark.parametrize(("encoding", "text"), SAMPLES)
async def test_every_reader_gets_the_text(tmp_path, encoding, text):
    path = tmp_path / "notes.txt"
    path.write_text(text + "\n", encoding, newline="\r\n")
    _, read_file, search_files = subflows.file_tools(tmp_path)
    read = [files.read_text(path), read_file("notes.txt"), from_text(path.read_bytes(), None).text]
    assert read == [text + "\n"] * 3
    assert (await search_files(".")).endswith(": " + text.splitlines()[-1])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_letter_after_megabytes_of_ascii(encoding):
    text = "a plain line\n" * 200_000 + "café\n"
    assert files.decode(text.encode(encoding), "it")[-20:] == text[-20:]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.sampled_from(["utf-8", "utf-16"]))
def test_unicode_is_never_misread(text, encoding):
    assert files.decode(text.encode(encoding), "it") == text


@pytest.mark.parametrize(
    "data",
    [b"\x89PNG\r\n\x1a\n", gzip.compress(b"text", mtime=0), bytes(range(256)), b"text " * 50 + b"\0", b"\xff\xfea\0b"],
)
def test_binary_is_refused(tmp_path, data):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(UsageError, match="data is not a text file"):
        files.read_text(tmp_path / "data")


@pytest.mark.parametrize("given", [None, "cp1251"])
@pytest.mark.parametrize(("encoding", "word"), [("cp1250", "Łódź"), ("latin-1", "é")])
def test_a_source_file_follows_its_coding_line(tmp_path, encoding, word, given):
    source = f"# coding: {encoding}\n'{word}'\n"
    (tmp_path / "flow.py").write_text(source, encoding, newline="\r\n")
    assert files.read_text(tmp_path / "flow.py", given) == source


@pytest.mark.parametrize("text", ["Price: £5", '{"price": "£12.50"}', "id\n1,Zoë", "é", "½ kg", "\x1b[31mÉCHEC\x1b[0m"])
def test_a_few_accents_are_refused_until_their_encoding_is_named(text):
    with pytest.raises(UsageError, match=r"in line \d.*--encoding cp1252"):
        files.decode(text.encode("cp1252"), "it")
    assert files.decode(text.encode("cp1252"), "it", "cp1252") == text


@pytest.mark.parametrize(("encoding", "text"), SAMPLES)
def test_a_named_encoding_is_for_text_that_is_not_unicode(encoding, text):
    assert files.decode(text.encode(encoding), "it", "cp1251" if encoding.startswith("utf") else encoding) == text


@pytest.mark.parametrize("given", [None, "cp1252"])
@pytest.mark.parametrize("damage", [b"Ren\xe9\n", "é".encode()[:1]])
@pytest.mark.parametrize("line", ["Café für £5", "Mr Müller paid the invoice, and then he went to the office.", "你好"])
def test_utf8_with_a_bad_byte_is_never_read_as_another_encoding(line, damage, given):
    with pytest.raises(UsageError, match=r"encoding, utf-8, lacks: 0x.. in line 201"):
        files.decode(f"{line}\n".encode() * 200 + damage, "it", given)


@pytest.mark.parametrize("name", ["ansi-ish", "base64", "", 1252])
def test_an_unknown_encoding_is_refused_at_once(name):
    with pytest.raises(UsageError, match="no text encoding"):
        subflows.Session(encoding=name)
