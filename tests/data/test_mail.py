import base64

import pytest

from textclf_torch.errors import DataWarning, InputError


def part(content, kind="text/plain", charset="utf-8", codec=None):
    encoded = base64.encodebytes(content.encode(codec or charset)).decode()
    return (
        f"Content-Type: {kind}; charset={charset}\nContent-Transfer-Encoding: base64\n\n{encoded}"
    )


def multipart(kind, *parts):
    body = "".join(f"--{kind}\n{section}\n" for section in parts)
    return f"Content-Type: multipart/{kind}; boundary={kind}\n\n{body}--{kind}--\n"


@pytest.fixture
def read(save, texts_of):
    return lambda message: texts_of(save(message, "message.eml"))[0]


@pytest.mark.parametrize(
    ("text", "charset", "codec"),
    [
        ("חשבונית", "iso-8859-8-i", "iso8859-8"),
        ("密碼錯誤", "gb2312", "gbk"),
        ("①番", "shift_jis", "cp932"),
        ("똠방", "ks_c_5601-1987", "cp949"),
        ("ภาษา", "windows-874", "cp874"),
        ("5 €", "iso-8859-1", "cp1252"),
        ("café", "us-ascii", "utf-8"),
        ("한국", "iso-2022-kr", "iso2022_kr"),
        ("café", "utf-16", "utf-16"),
    ],
)
def test_charsets_mean_what_mail_programs_mean_by_them(read, text, charset, codec):
    subject = f"Subject: =?{charset}?b?{base64.b64encode(text.encode(codec)).decode()}?=\n"
    assert read(subject + part(text, charset=charset, codec=codec)) == f"{text}\n{text}"


def test_bytes_outside_the_charset_are_reported(read):
    with pytest.warns(DataWarning, match="utf-8"):
        assert read(part("café", codec="cp1252")) == "caf\ufffd"


def test_the_html_version_is_read_only_if_the_plain_one_lacks_its_words(read):
    html = part("<p>my parcel is late</p>", "text/html")
    assert (
        read(multipart("alternative", part("My parcel is *late*"), html)) == "My parcel is *late*"
    )
    assert read(multipart("alternative", part("View as HTML"), html)).endswith("my parcel is late")


def test_an_inline_file_or_a_footer_does_not_replace_the_body(read):
    html, log = part("<p>locked out</p>", "text/html"), part("step 1", "text/plain; name=log.txt")
    assert read(multipart("mixed", html, log)) == "locked out"
    assert read(multipart("mixed", html, part("Unsubscribe"))) == "locked out\nUnsubscribe"
    assert read(multipart("mixed", log)) == "step 1"


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<a title='a>b' href=\"c>d\">late</a> &amp; 1 < 2", "late & 1 < 2"),
        ("<!DOCTYPE html><!-- <p>no</p> --><SCRIPT>a<b</SCRIPT >late", "late"),
        ("<p class=it's>late</p><p>it's</p>", "late it's"),
        pytest.param("late &#" + "1" * 5000 + ";", "late", id="long reference"),
        # Each of these would take many minutes if the time grew with the square of the length.
        pytest.param("late" + '<a href="x" ' * 100_000, "late", id="open tags"),
        pytest.param("late" + "<!--" * 200_000, "late", id="open comments"),
        pytest.param("late" + "<style>" * 200_000, "late", id="open styles"),
        pytest.param("<b>" * 200_000 + "</i>" * 200_000 + "late", "late", id="unmatched tags"),
    ],
)
def test_html_gives_its_visible_text(read, html, text):
    assert read(part(html, "text/html")) == text


def test_huge_headers_are_cut(read):
    headers = f'Subject: {"=?a?q?" * 100_000}\nContent-Type: text/plain; a="{";" * 500_000}"\n'
    subject, body = read(f"{headers}\nlate").split("\n")
    assert 0 < len(subject) <= 4000
    assert body == "late"


def test_parts_that_are_nested_too_deeply_are_refused(read):
    with pytest.raises(InputError, match=r"message\.eml.*nested"):
        read("Content-Type: message/rfc822\n\n" * 5000)
