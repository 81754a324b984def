"""First words for user messages. The target finishes each one, so these set the topics and nothing else."""

import random

_GENERAL = (
    "|||What|What is|What are|What would|Why|Why do|How|How do I|How does|How can|Which|Who|When|Is it|Can you|"
    "Could you|Please|I|I'm|I need|I have|My|We|Explain|Explain the difference between|Describe|Discuss|Compare|List|"
    "Suggest|Give me|Tell me about|Help me|Summarize|Rewrite|Edit|Translate|Extract|Classify|Analyze|Evaluate|"
    "Provide|Create|Design|Plan|Draft|Write|Write a|Write a story|Write a poem|Write an email|Write an essay|"
    "Write an article|Imagine|Suppose|Pretend|Act as|You are|Consider|Given|Read the following|Here is|In"
)
_CODE = (
    "Write a Python function|Write a Python function that|Write a function to|Write a program|Implement|"
    "Implement a function that takes a list|Write a function that takes a string|Create a class|In Python,|"
    "Write a JavaScript|Write a C++|Write a Java|Write a SQL query|Write a shell script|Write unit tests for|"
    "Fix the bug in this code:\n\n```python\ndef|What does this code do?\n\n```python\n|"
    "Make this faster:\n\n```python\ndef|Finish this function:\n\ndef|Fill in the body.\n\n```python\ndef|"
    "Implement the following:\n\nfrom typing import|Write the missing code.\n\ndef is_|def|import"
)
_MATH = (
    "{name} has {n}|{name} bought {n}|{name} earns ${n}|{name} is {n} years|{name} wants to buy|{name} spends {n}|"
    "{name} and {other} have {n}|{name} has twice as many|Every day, {name}|A store sells|A farmer has {n}|"
    "A train travels|A class of {n}|A company|A recipe|A rectangle|There are {n}|If {n}|If a|How many|How much|Solve|"
    "Calculate|Find the|What is the probability|Solve this word problem: {name}|Work it out step by step. {name}"
)
_NAMES = "Ana|Ben|Chen|Dina|Emma|Farid|Grace|Hugo|Ivy|John|Kate|Leo|Maria|Nina|Omar|Priya|Sam|Tom|Yuki|Zoe"


def draw_opening(rng: random.Random) -> str:
    kind = rng.choice([_GENERAL, _CODE, _MATH])
    name, other = rng.sample(_NAMES.split("|"), 2)
    return rng.choice(kind.split("|")).format(name=name, other=other, n=rng.randint(2, rng.choice([12, 60, 400])))
