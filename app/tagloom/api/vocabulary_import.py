"""Runs the import of a vocabulary in a background thread of the service."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tagloom.annotation.tagger import Tagger
from tagloom.api.observability import log_event
from tagloom.curation.schemas import VocabularyImport
from tagloom.curation.vocabulary import ImportPlan, apply_import
from tagloom.errors import BusyError, ConflictError, TagloomError


class VocabularyImporter:
    """Runs one import at a time, on one core. Thread-safe. Its status is that of this process."""

    def __init__(self) -> None:
        self.status = VocabularyImport()
        self._pool = ThreadPoolExecutor(1, "vocabulary")
        self._running = threading.Lock()
        self._is_closed = False

    def start_import(
        self, tagger: Tagger, create_plan: Callable[[], ImportPlan]
    ) -> tuple[VocabularyImport, Future[VocabularyImport]]:
        """Call `create_plan`, and apply the plan in the background. Raises ConflictError if an import is running."""
        if not self._running.acquire(blocking=False):
            raise ConflictError("A vocabulary is already being imported. GET /vocabulary/import gives its progress.")
        try:
            plan = create_plan()
            self.status = status = VocabularyImport(state="running", total=len(plan.phrases), warnings=plan.warnings)
            return status, self._pool.submit(self._run_import, tagger, plan)
        except BaseException:
            self._running.release()
            raise

    def close(self) -> None:
        """Stop the running import. It changes no term, and the next import of that file resumes its work."""
        self._is_closed = True
        self._pool.shutdown()

    def _run_import(self, tagger: Tagger, plan: ImportPlan) -> VocabularyImport:
        try:
            result = apply_import(tagger.repository.library, plan, self._report_progress)
            tagger.get_vocabulary().term_scorer.load_texts()
        except Exception as error:
            message = str(error) if isinstance(error, TagloomError) else type(error).__name__
            log_event(logging.WARNING, "the vocabulary import failed", error, reason=message)
            result = self.status.model_copy(update={"state": "failed", "message": message})
            raise
        finally:
            self.status = result
            self._running.release()
        return result

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        if self._is_closed:
            raise BusyError("The service stopped during the import.")
        self.status = self.status.model_copy(update={"completed": done, "total": total})
