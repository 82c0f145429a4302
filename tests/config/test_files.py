import pytest

from ngpnet.config import ConfigWarning, read_config

TEXT = r"""// A café's config
{
    "url": "http://a/*b*/,]", /* strings keep "everything",
    even this */ "path": "C:\\",
    "nested": [1, 2e-1, // the last one
    ],
} // no line end"""
CONFIG = {"url": "http://a/*b*/,]", "path": "C:\\", "nested": [1, 0.2]}


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "config.json").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "config.json")

    return write_and_read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_as_people_write_them(read, encoding, line_end):
    assert read(TEXT.replace("\n", line_end), encoding) == CONFIG


@pytest.mark.parametrize(("note", "encoding"), [("café", "cp1252"), ("設定", "shift_jis")])
def test_a_note_in_a_legacy_code_page_harms_nothing_around_it(read, note, encoding):
    assert read(f'{{"note": "{note}", /*{note}*/ "n": 1}}', encoding)["n"] == 1


BAD_FILES = {
    "is empty": " // nothing\n",
    "line 3, column 11: not valid JSON at 'ReLU}'": '/* one\ntwo */ {\n    "a":  ReLU}',
    "at '```json'": "```json\n{}\n```",
    "at the end": '{"a": 1',
    "at ',]}'": '{"a": [,]}',
    "column 4": "{} " + "/* " * 300_000,
    "Unterminated string": '{"' + '\\"' * 300_000,
    "holds a list": "[{}]",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, cause):
    with pytest.raises(ValueError, match=rf"config\.json.*{cause}"):
        read(BAD_FILES[cause])


def test_a_repeated_key_warns(read):
    with pytest.warns(ConfigWarning, match='"a" is given twice'):
        assert read('{"a": 1, "a": 2}') == {"a": 2}


def test_a_parent_file_warns(read):
    with pytest.warns(ConfigWarning, match='"parent" is not followed'):
        assert read('{"parent": "base.json"}') == {"parent": "base.json"}
