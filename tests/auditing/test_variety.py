"""The suspects that the page shows first differ in their labels and their wording."""

from textclf_torch.auditing.suspects import varied


def suspect(text, label="a", likelier="b", words=()):
    return {"text": text, "label": label, "likelier_label": likelier, "words": list(words)}


def test_each_pair_of_labels_comes_once_before_any_comes_twice():
    rows = [suspect("one"), suspect("two"), suspect("three", "b", "a"), suspect("one", "c")]
    assert varied(rows, 9) == [[rows[0]], [rows[2]], [rows[3]], [rows[1]]]
    assert varied(rows, 2) == [[rows[0]], [rows[2]]]


def test_rows_are_grouped_by_their_texts_or_by_the_terms_that_decided():
    rows = [
        suspect("What is HTML ?"),
        suspect("a long complaint", words=["late", "parcel"]),
        suspect("WHAT IS DSL ?"),
        suspect("quite another story", words=["parcel", "late", "again"]),
        suspect(""),
        suspect(""),
    ]
    assert varied(rows, 9) == [[rows[0], rows[2]], [rows[1], rows[3]], [rows[4]], [rows[5]]]


def test_a_pattern_takes_one_place_on_the_page_and_the_full_list_keeps_its_order(audit, topics):
    rows = topics(["cat", "dog", "eel"] * 100)
    rows += [(f"cat0 cat1 cat2 cat3 cat4 cat5 code{n} note{n}", "dog") for n in range(3)]
    rows[1], rows[2] = (rows[1][0], "eel"), (rows[2][0], "cat")
    audited = audit(rows)
    shown = {row["row"]: row["alike"] for row in audited.findings["suspects"]["examples"]}
    assert sorted(shown.values()) == [0, 0, 2] and shown[1] == shown[2] == 0
    chances = [row["probability"] for row in audited.suspects]
    assert len(chances) == 5 and chances == sorted(chances)
    assert "2 more" in (audited.folder / "report.html").read_text("utf-8")
