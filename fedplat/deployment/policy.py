"""Which jobs a site accepts. Its own file decides that, and nothing that a server sends can widen it."""

from __future__ import annotations

from dataclasses import dataclass

from fedplat.core.errors import JobRefused, printable
from fedplat.core.hub_names import is_pretrained
from fedplat.core.settings import PASSED
from fedplat.deployment.job import JobSpec, PrivacyOffer
from fedplat.strategies.privacy import Privacy


@dataclass(frozen=True)
class Policy:
    """Accepts only the job of the site's own experiment file."""

    own: JobSpec
    #: The least privacy that it takes, and the rounds and cohorts that its file has with that.
    privacy: Privacy
    rounds: int
    clients_per_round: int
    #: A site's file need not say how many sites there are.
    clients: int | None
    #: Whether it tells a server the statistics of its table.
    sends_statistics: bool = True

    def check(self, job: JobSpec) -> None:
        if self.privacy.is_on and (shortfall := self._shortfall(job.privacy)):
            raise JobRefused(f"the server offers less privacy than this site's [privacy] asks for: {shortfall}")
        for key, own in self.own.labels.items():
            if (theirs := job.labels.get(key, own)) != own:
                raise JobRefused(
                    f"the server reads labels in another way: its {key} is {printable(theirs)}, and this site's is "
                    f"{own}. Give both the same experiment file"
                )
        if job.classes is None and not self.sends_statistics:
            raise JobRefused("the server asks for statistics, and this site's data.preprocessing says to send none")
        if self.own.preprocessing not in ("", job.preprocessing):
            raise JobRefused("the server prepares the data otherwise than this site's data.preprocessing says")
        if differing := self._differences(job):
            raise JobRefused(
                f"it has {', and '.join(differing[:3])}. Give both the same experiment file and --set options"
            )

    def _differences(self, job: JobSpec) -> list[str]:
        ours, theirs = self.own.settings, job.settings
        # A module from Python is compared by its layers.
        is_passed = PASSED in (kinds := (ours.get("model.kind"), theirs.get("model.kind")))
        # A pretrained model is compared by its weights and its tokenizer, so a site's copy may have any name.
        places = ("model.kind", "model.revision") if all(map(is_pretrained, kinds)) else ()
        return [
            f"{key} = {value!r} where the server has {printable(repr(theirs[key]), 60)}"
            for key, value in ours.items()
            if theirs.get(key, value) != value and key not in places and not (is_passed and key.startswith("model."))
        ]

    def _shortfall(self, offered: PrivacyOffer | None) -> str | None:
        asked = self.privacy
        if offered is None:
            return "it adds no noise"
        if offered.keeps_records and not asked.keep_records:
            return "it keeps records that have no noise, by privacy.keep_records"
        if offered.noise < (asked.noise or 0):
            return f"its privacy.noise is {offered.noise:g}, and this site's least is {asked.noise:g}"
        limits = [("privacy.delta", offered.delta, asked.delta)]
        if asked.most_epsilon is not None:
            limits.append(("epsilon", offered.epsilon, asked.most_epsilon))
        else:
            chance = min(self.clients_per_round / (self.clients or offered.clients), 1.0)
            limits.append(("number of rounds", offered.rounds, self.rounds))
            limits.append(("share of clients in a round", offered.clients_per_round / offered.clients, chance))
        for name, found, most in limits:
            if found > most:
                return f"its {name} is {found:g}, and this site's most is {most:g}"
        return None
