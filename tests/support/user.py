"""A user at a terminal, in a folder of their own."""

import csv
import json
import sys

import pypdfium2
import yaml

from tests.support.processes import Agent, Child, Marked
from tritune.coordinator.checkpoint import contents

NO_PDFS = {"skip_summary_reports": True, "skip_detailed_reports": True}
ONE_POINT = {"run_config_search_disable": True}


def pdf_pages(path):
    document = pypdfium2.PdfDocument(path)
    return [" ".join(page.get_textpage().get_text_range().replace("\ufffe", "-").split()) for page in document]


class User:
    def __init__(self, folder):
        self.folder, self.models = folder, folder / "models"
        self.marked = Marked()
        self.environment = self.marked.environment

    def start(self, *arguments, command="tritune.coordinator", host=None, environment=None):
        words = [*(host.prefix if host else []), sys.executable, "-m", command, *arguments]
        return Child(words, self.environment | (environment or {}), self.folder)

    def run(self, *arguments, status=0, **settings):
        return self.start(*arguments, **settings).finish(status)

    def start_profile(self, *arguments, host=None, **options):
        """Unless told otherwise: the model `m`, with no confirmation and no PDFs. None takes an option out."""
        config = {"model_repository": "models", "profile_models": "m", "confirm": 0} | NO_PDFS | options
        text = yaml.safe_dump(
            json.loads(json.dumps({k: v for k, v in config.items() if v is not None}, default=str)), sort_keys=False
        )
        (self.folder / "config.yaml").write_text(text)
        return self.start("profile", "-f", "config.yaml", *arguments, host=host)

    def profile(self, *arguments, status=0, **options):
        return self.start_profile(*arguments, **options).finish(status)

    def agent(self, name="agent", *arguments, environment=None, **settings):
        return Agent(
            self.folder / f"state-{name}",
            name,
            *arguments,
            environment=self.environment | (environment or {}),
            **settings,
        )

    def summary(self, folder="."):
        return json.loads((self.folder / folder / "results/summary.json").read_text())

    def best(self, model="m"):
        return self.summary()["models"][model]["best"]

    def counts(self):
        run = self.summary()["run"]
        return run["measured"], run["reused"], run["failed"]

    def rows(self, name="metrics-model-inference.csv", folder="."):
        with (self.folder / folder / "results" / name).open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def column(self, header, name="metrics-model-inference.csv"):
        return [row[header] for row in self.rows(name)]

    def checkpoint(self):
        return contents.read(self.folder / "checkpoints", print)

    def summary_pdf(self, model="m"):
        return pdf_pages(self.folder / "reports/summaries" / model / "result_summary.pdf")

    def detailed_pdf(self, variant):
        return pdf_pages(self.folder / "reports/detailed" / variant / "detailed_report.pdf")
