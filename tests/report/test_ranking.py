import pytest
from scipy.stats import ttest_ind

from pipeline.errors import UserError
from pipeline.report.conclusion import verdict
from pipeline.report.ranking import rank
from pipeline.report.runs import Run
from pipeline.report.tables import ranked_rows


def run(name, stage, scores, settings=None):
    """A run that shares no job with any other."""
    return Run(
        name,
        settings or {},
        manifests={stage: {"flops": 1e9, "parameters": 1000, "seconds": 1}},
        scores={stage: scores},
        jobs={name: {"stage": stage}},
    )


def seeds(name, rewards):
    return [
        run(f"{name}_seed-{seed}", "rl", {"reward": reward}, {"rl.lr": name, "seed": seed})
        for seed, reward in enumerate(rewards)
    ]


@pytest.mark.parametrize(("rewards", "is_clear"), [([0.52, 0.53, 0.54], False), ([0.525, 0.535, 0.545], True)])
def test_seeds_are_ranked_by_their_mean_and_a_lead_is_judged_by_a_t_test(rewards, is_clear):
    others = [0.50, 0.51, 0.52]
    assert (ttest_ind(rewards, others).pvalue < 0.05) == is_clear
    runs = [*seeds("low", others), *seeds("high", rewards)]
    ranking = rank(runs)
    text = verdict(ranking, failed=0)
    assert text.startswith(f"Of 6 runs, high is best, with {rewards[1]:.3f} reward. It leads low by")
    assert text.endswith(f"{'more than' if is_clear else 'within what'} the seeds explain (they vary by 0.010).")
    best, *_, worst = ranked_rows(runs, ranking)
    assert (best["Rank"], best["Mean of seeds"], best["Spread of seeds"]) == pytest.approx((1, rewards[1], 0.01))
    assert worst["Rank"] == 2


def test_runs_with_different_stages_are_ranked_by_a_score_that_they_share():
    pretrained = run("a", "pretrain", {"bits_per_byte": 2.0})
    ranking = rank([pretrained, run("b", "sft", {"bits_per_byte": 1.0, "chat_loss": 3.0})])
    assert (ranking.metric.name, [one.name for one in ranking.runs]) == ("bits_per_byte", ["b", "a"])
    with pytest.raises(UserError, match="no score in common"):
        rank([pretrained, run("b", "sft", {"chat_loss": 3.0})])
