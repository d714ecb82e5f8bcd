import pytest

from narrowcast.data.readers.listing import label_files
from narrowcast.data.readers.reading import Reading
from narrowcast.errors import InputError

WORDS = ["Well, yes; 12 of them", "42"]


def transcripts(folder, name, content):
    files = [folder / "a-1.flac", folder / "a-2.flac"]
    for file in files:
        file.touch()
    (folder / name).write_bytes(content.format(*WORDS).encode())
    reading = Reading(lambda _: [], {}, None)
    reading.takes_transcripts = True
    return [label for _, label in label_files(folder, files, reading)], reading.label_problem


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.tsv", "file\ttext\na-1.flac\t{}\na-2.flac\t{}\n"),
        ("list.tsv", "a-1.flac\t{}\na-2.flac\t{}"),
        ("list.tsv", "speaker\tpath\tsentence\tage\nx\ta-1.flac\t{}\t30\ny\ta-2.flac\t{}\t40\n"),
        ("a.trans.txt", "a-1 {}\na-2 {}\n"),
        ("metadata.csv", "a-1|{}\na-2|{}\n"),
        ("metadata.csv", 'file_name,transcription\na-1.flac,"{}"\na-2.flac,{}\n'),
        ("metadata.csv", "file_name,transcription\na-1.flac,{}\na-2.flac,{}\n"),
        ("LIST.CSV", '\ufeffMy clips\r\n\r\nFile;Text\r\nA-1.FLAC;"{}"\r\n;\r\na-2.flac;{}\r\n'),
    ],
)
def test_a_list_gives_each_clips_words_as_they_are_written(tmp_path, name, content):
    assert transcripts(tmp_path, name, content) == (WORDS, None)


def test_a_comma_that_could_start_another_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="Put quotes round"):
        transcripts(tmp_path, "list.csv", "file,text,speaker\na-1.flac,{},x\na-2.flac,{},y\n")


def test_a_folder_without_a_list_says_so(tmp_path):
    assert "has no transcripts" in transcripts(tmp_path, "notes.md", "")[1]


@pytest.mark.parametrize(("name", "line"), [("{}.trans.txt", "{}-1 {}\n"), ("{}-1.txt", "{1}\n")])
def test_each_subfolder_may_hold_its_own_transcripts(tmp_path, name, line):
    files = [tmp_path / speaker / "chapter" / f"{speaker}-1.flac" for speaker in "abc"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    for file, speaker, words in zip(files, "ab", WORDS, strict=False):
        file.with_name(name.format(speaker)).write_text(line.format(speaker, words))
    reading = Reading(lambda _: [], {}, None)
    reading.takes_transcripts = True
    assert label_files(tmp_path, files, reading) == list(zip(files, WORDS, strict=False))
    assert "1 files" in reading.notes[0]
