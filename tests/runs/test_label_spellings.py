"""Settings and later files may spell a label differently from the training rows."""


def test_evaluate_and_settings_find_labels_in_any_spelling(run, train, write_csv):
    rows = [
        (f"{label} {label} word{number}", label)
        for label in ("ham", "spam")
        for number in range(20)
    ]
    write_csv("train.csv", rows)
    write_csv("test.csv", [(text, f"{label.title()}.") for text, label in rows])
    settings = "decision.positive=SPAM", "decision.threshold=0.5", "model.class_weight={Spam:2}"
    trained = train("data.train=train.csv", "data.test=test.csv", *settings)
    scored = run("evaluate", f"model={trained.folder}", "data.test=test.csv", folder="scored")
    for result in trained, scored:
        assert (result.metrics["test"]["accuracy"], result.metrics["test"]["positive"]) == (
            1,
            "spam",
        )


def test_a_label_that_only_held_out_rows_have_is_one_label(train, write_csv):
    def rows(other, start):
        known = [
            (f"{label} word{start + n}", label) for label in ("fee", "late") for n in range(30)
        ]
        return known + [(f"weather{start + n}", other) for n in range(30) if other]

    write_csv("train.csv", rows(None, 0))
    write_csv("validation.csv", rows("Other", 100))
    write_csv("test.csv", rows("other.", 200))
    files = [f"data.{part}={part}.csv" for part in ("train", "validation", "test")]
    assert train(*files, "decision.out_of_scope=OTHER").metrics["test"]["accuracy"] > 0.9
