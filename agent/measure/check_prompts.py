"""The questions with which the output check ends its made-up prompts."""

QUESTIONS = (
    "What is the capital of France?",
    "Count from one to ten in words.",
    "Name the days of the week, in order.",
    "What do bees make?",
    "How many legs does a spider have?",
    "Translate 'good morning' into Spanish.",
    "What is twelve times twelve?",
    "At what temperature does water freeze?",
    "Write a Python function that adds two numbers.",
    "Which planet is nearest to the sun?",
    "Who wrote Romeo and Juliet?",
    "List the first six letters of the alphabet.",
    "What is the largest ocean?",
    "What does CPU stand for?",
    "Which gas do plants take from the air?",
    "How many minutes are there in an hour?",
)
