"""Train a text classifier, test it, and write the model, its scores and a report to a folder.

    python -m textclf_torch.train                          the bundled sample
    python -m textclf_torch.train data.train=reviews.csv   columns text and label; 20% held out
    ... data.text=body data.label=stars data.test=new.csv  name the columns; give a test file
    ... model=auto                                         the most accurate model, with no tuning
    ... model=auto encoder=small                           with a pretrained encoder too
    ... data.numeric=rating data.categorical=channel       other columns as features
    ... decision.target_accuracy=0.97                      abstain when unsure
    ... model.max_megabytes=2                              limit the saved model's size
    ... penalty=l1 penalty.C=0.5 optimizer=adam cv.folds=5
    ... decision.positive=spam decision.target_precision=0.99
    ... -m penalty.C=0.1,1,10 optimizer=sgd,adam           a sweep, ranked on validation rows
    ... 'data.train=parts/*.csv' data.streaming=true       a corpus larger than memory
    ... trainer.resume=DIR                                 resume an interrupted run
    ... --config-path DIR --config-name config             repeat a run
    ... hydra.run.dir=DIR                                  choose the output folder

Then use the model with textclf_torch.predict, .evaluate, .compare, .explain, .serve and .export.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("train", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
