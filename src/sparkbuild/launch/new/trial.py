"""Sizing a draft by rehearsal, where the stack's image is on this machine already."""

import io
from contextlib import redirect_stderr
from copy import deepcopy
from dataclasses import dataclass, replace

from sparkbuild.errors import HostError, PrerequisiteError, UsageError
from sparkbuild.image.options import BuildOptions
from sparkbuild.launch.arguments import Settings
from sparkbuild.launch.new import sizing
from sparkbuild.launch.new.checkpoint import WITHOUT_A_TOKENIZER
from sparkbuild.launch.new.draft import Draft
from sparkbuild.launch.new.fitting import AS_FITS, Fitter
from sparkbuild.launch.new.sizing import CONTEXT, Fit
from sparkbuild.launch.options import Options
from sparkbuild.launch.rehearsal import answers, before_launch, by_itself, reads
from sparkbuild.launch.rehearsal.result import Rehearsal
from sparkbuild.recipe import consent
lazy from sparkbuild.launch import decision  # It is what calls us, for `launch MODEL`.

MOST_SPLITS = 3  # Each takes a rehearsal of its own.


class NoRehearsalError(Exception):
    """Arithmetic has to do. The message is empty where that needs no explanation."""


class RefusedError(PrerequisiteError):
    """The image's own vLLM will not run the model."""


@dataclass(frozen=True)
class Trial:
    fitter: Fitter
    options: Options  # The image, the variables and the flags of the launch, if there is one.

    def _draft_with(self, split: Settings) -> Draft:
        """With the longest context, as one rehearsal also answers for all shorter ones."""
        draft = deepcopy(self.fitter.draft)
        changes = dict(split)
        longest = self.fitter.contexts()[0]
        if longest not in (None, AS_FITS):
            changes[CONTEXT] = longest
        checkpoint = self.fitter.subject.checkpoint
        if checkpoint and not checkpoint.has_tokenizer:
            changes |= WITHOUT_A_TOKENIZER
        for flag, value in changes.items():
            draft.set(flag, value, why="")
        if sizing.nodes_in(split) > 1:
            draft.set_for_a_cluster()
        return draft

    def _rehearse(self, split: Settings) -> Rehearsal:
        """The answer may be a refusal."""
        options = replace(self.options, platform=by_itself.NATIVE_PLATFORM, solo=False, nodes=())
        try:
            with redirect_stderr(io.StringIO()):  # Notices about a recipe that nobody sees.
                deployment = decision.decide(options, recipe=self._draft_with(split).as_recipe())
            if consent.requests(deployment.recipe, serving=True):  # Of someone else's stack.
                raise NoRehearsalError
            if not (before_launch.is_wanted(deployment) and by_itself.has_image(deployment)):
                raise NoRehearsalError
        except HostError, PrerequisiteError, UsageError:  # As when there is no engine.
            raise NoRehearsalError from None
        try:
            rehearsal = by_itself.rehearse(answers.ask(deployment), BuildOptions())
        except (HostError, PrerequisiteError) as error:
            raise NoRehearsalError(str(error)) from None
        if not (rehearsal.accepted or rehearsal.refused):
            raise NoRehearsalError(rehearsal.message)
        return rehearsal

    def _accepted(self, split: Settings) -> Rehearsal:
        """If vLLM refuses the speculative decoding, the model is served without it."""
        draft = self.fitter.draft
        rehearsal = self._rehearse(split)
        if not (rehearsal.refused and draft.speculates):
            return rehearsal
        plain = deepcopy(draft)
        plain.leave_out_speculation("")
        without_it = replace(self, fitter=replace(self.fitter, draft=plain))._rehearse(split)
        if without_it.accepted:
            draft.leave_out_speculation(f"vLLM refuses it: {rehearsal.message}")
        return without_it

    def weight_bytes(self) -> int:
        """For a folder that has a model's configuration, and not yet its weights."""
        rehearsal = self._accepted({})
        if rehearsal.refused:
            raise self._refusal(rehearsal)
        return sum(stage.weights for stage in rehearsal.stages)

    def _refusal(self, rehearsal: Rehearsal) -> RefusedError:
        name = self.fitter.subject.source
        remedy = "If you think that it would start, pass --no-rehearse."
        return RefusedError(f"vLLM refuses {name}: {rehearsal.message}", remedy)

    def fit(self, by_arithmetic: Fit) -> Fit:
        """From the split that arithmetic chose, on to wider ones."""
        splits = self.fitter.splits
        first = splits.index(by_arithmetic.split)
        refusals = []
        tried = splits[first : first + MOST_SPLITS]
        for split in tried:
            rehearsal = self._accepted(split)
            if rehearsal.refused:
                refusals.append(self._refusal(rehearsal))
                if not split:  # More nodes would change nothing.
                    raise refusals[0]
            elif fit := self.fitter.with_split(split, rehearsal):
                self.fitter.draft.remarks += reads.offer_remarks(reads.from_rehearsal(rehearsal))
                return fit
        if len(refusals) == len(tried):
            raise refusals[0]
        raise NoRehearsalError("it fitted in none of the ways that were rehearsed")
