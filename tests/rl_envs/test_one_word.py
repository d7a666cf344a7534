from collections import Counter

from rl_envs.one_word import load_environment


def test_no_constant_answer_scores_and_the_eval_examples_are_unseen():
    environment = load_environment()
    train, held_out = environment.get_dataset(), environment.get_eval_dataset()
    assert Counter(train["answer"]).most_common(1)[0][1] < 0.1 * len(train)
    assert not {text.split(".")[0] for text in train["question"]} & {t.split(".")[0] for t in held_out["question"]}
