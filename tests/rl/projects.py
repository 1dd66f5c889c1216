from tests.projects import questions, write_jsonl

REWARDS = """
def spaces(prompt, answer, weight):
    return weight * answer.count(" ") / 4 + len(answer) / 100
"""


def with_problems(project, count=40, **rl):
    """A reward that even an untrained model's answers differ in."""
    write_jsonl(project.folder / "problems.jsonl", [{**one, "weight": 1} for one in questions(60 + count)[60:]])
    module = f"rewards_{abs(hash(project.folder))}"  # This process remembers those of other tests.
    (project.folder / f"{module}.py").write_text(REWARDS)
    keys = {"reward": f"{module}:spaces", "steps": 6, "batch_size": 2, "group_size": 3, "max_tokens": 5}
    return project.configure(data={"problems": "problems.jsonl"}, rl=keys | {"log_every": 1, "eval_every": 3} | rl)
