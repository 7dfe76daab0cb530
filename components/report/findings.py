"""This module says in sentences what a sweep's numbers support, and what makes them less than fair."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from components.report.comparison import Comparison, Family, largest_cohort
from components.report.configurations import TIME, Configuration
from components.report.jobs import MEMORY, JobRow
from components.report.timing import CHANCE, NOTABLE_DRIFT, UNSEEN_SLOWDOWN, Lead
from components.report.verdict import ScoreChange, Verdict
from components.system.files import format_bytes

_FEWEST_CLEAR = 6  # winning every one of five requests happens by chance more often than one time in twenty
_NOTABLE_MEMORY_RATIO = 1.05
_MAX_NAMED = 4


def conclusion(comparison: Comparison) -> str:
    """Returns the report's opening sentence, which names the fastest configuration that is no worse."""
    measured, baseline = comparison.measured, comparison.baseline
    if not measured or not baseline:
        return "No job has finished, so there is nothing to compare."
    if len(measured) == 1:
        spread, count = measured[0].spread(TIME), counted(len(measured[0].finished), "job")
        timing = f": {format_seconds(spread.median)} a request, the median of {count}" if spread else ""
        return f"Only one configuration has results{timing}."
    if not comparison.directions:
        return speed_finding(comparison)

    the_baseline, machine = f"the baseline, {baseline.label}", _machine(comparison)
    passed, undecided = comparison.with_outcome("no worse"), comparison.with_outcome("unknown")
    if not passed and not undecided:
        return f"Keep {the_baseline}: every other setting is worse."
    if not passed:
        advice = comparison.verdicts[undecided[0]].advice
        return f"No setting is yet known to be as good as {the_baseline}: {advice}."

    leads = [lead for one in passed if not math.isnan((lead := Lead(one, baseline)).ratio)]
    if not leads:
        verb = "scores" if len(passed) == 1 else "score"
        return f"{_named(passed)} {verb} no worse than {the_baseline}, but there are no times to compare."
    best = max(leads, key=lambda lead: lead.ratio)
    setting = "setting" if len(leads) == len(passed) else "timed setting"
    if best.ratio <= 1:
        deficits = [Lead(baseline, lead.first) for lead in leads]
        if unproven := next((deficit for deficit in deficits if not deficit.is_clear()), None):
            return (
                f"{unproven.second.label} scores no worse than {the_baseline}, "
                f"and the baseline is not clearly faster{machine}: {_doubt(unproven)}."
            )
        return f"Keep {the_baseline}: every {setting} that is known to score as well is slower{machine}."
    rivals = [Lead(best.first, lead.first) for lead in leads if lead is not best]
    close = [rival.second for rival in rivals if not rival.is_clear()]
    speed_up = f"{_speed_up(best)}{machine}"
    if best.is_clear() and not close:
        return f"{best.first.label} is the fastest {setting} that scores no worse than {the_baseline}: {speed_up}."
    # The best of several has had several chances to beat the baseline by luck.
    if best.is_clear(CHANCE / len(leads)):
        return (
            f"{best.first.label} scores no worse than {the_baseline}, and is {speed_up}, "
            f"though not clearly faster than {_named(close)}."
        )
    return (
        f"{best.first.label} scores no worse than {the_baseline}, but is not clearly faster{machine}: {_doubt(best)}."
    )


def speed_finding(comparison: Comparison) -> str:
    """Says which configuration is the fastest, whatever its clips are like."""
    cohort = comparison.timed
    if not cohort.members:
        return "No two configurations were timed on the same prompt, pictures and seed, so none can be called faster."
    first, *others = sorted(cohort.members, key=lambda one: one.by_request(TIME).loc[list(cohort.cases)].median())
    leads = [Lead(first, other) for other in others]
    machine = _machine(comparison)
    if unproven := next((lead for lead in leads if not lead.is_clear()), None):
        measured = f"{first.label} measured {unproven.ratio:.2f} times as fast as {unproven.second.label}"
        return f"No configuration is clearly the fastest{machine}: {measured}, but {_doubt(unproven)}."
    among = "" if len(leads) + 1 == len(comparison.measured) else f" of the {len(leads) + 1} that can be compared"
    lead = leads[0]
    rival = f"the next, {lead.second.label}" if len(leads) > 1 else lead.second.label
    return f"{first.label} is the fastest{among}{machine}: {_speed_up(lead)} as {rival}, and {_wins(lead)}."


def further_findings(comparison: Comparison) -> list[str]:
    findings = []
    if comparison.directions and comparison.timed.members:
        sentence = speed_finding(comparison).replace("No configuration is", "no configuration is", 1)
        findings.append(f"By time alone, {sentence}")
    findings += [*_vote_findings(comparison), _memory_finding(comparison)]
    findings += map(_family_finding, comparison.families[:_MAX_NAMED])
    return [finding for finding in findings if finding]


def blind_spots(comparison: Comparison) -> str:
    """Says what the verdict leaves out."""
    if not comparison.directions:
        return "The clips have no scores, so this says nothing of their quality. pipeline=score adds them."
    unseen = ["lip sync", "unnatural motion"]
    baseline = comparison.baseline
    judged = [name for name in comparison.directions if baseline and baseline.spread(f"scores.{name}")]
    if "prompt_match" not in judged:
        unseen.append("an ignored prompt")
    if "word_error" not in judged:
        unseen.append("wrong words")
    return (
        f"Scores can only rule a setting out. They cannot see {', '.join(unseen[:-1])} or {unseen[-1]}, "
        "so choose among the rest by a blind vote."
    )


def cautions(comparison: Comparison) -> Iterator[str]:
    """Yields a sentence for each thing that makes the comparison less than fair."""
    cohort, total = comparison.timed, len(comparison.jobs)
    if waiting := sum(job.status == "waiting" for job in comparison.jobs):
        yield f"{waiting} of {total} jobs had not run when this was written, so the figures may change."
    if lost := sum(job.status in ("failed", "skipped") for job in comparison.jobs):
        hit = [one for one in comparison.configurations if one.unfinished.keys() & {"failed", "skipped"}]
        where = f" They include jobs of {_named(hit)}." if hit and len(comparison.configurations) > 1 else ""
        yield f"{lost} of {total} jobs failed or were skipped, and count in no figure.{where}"
    yield from comparison.problems
    if shortened := sum(job.status == "ok" and job.reused_denoising for job in comparison.jobs):
        yield (
            f"{shortened} of {total} jobs took finished windows or saved steps from the cache, so their times are "
            "left out. Sweep again with prompt_cache=false to time them."
        )
    if not cohort.members:
        return
    ranked = set(cohort.members)
    if left_out := [one for one in comparison.measured if one not in ranked]:
        yield f"Left out of the ranking, for want of the same timed requests: {_named(left_out)}."
    if any(len(member.requests) > len(cohort.cases) for member in cohort.members):
        yield "The configurations finished different requests. Medians cover all of them; ratios only the shared ones."
    if not cohort.members[0].times_prompt_encoding:
        yield (
            "Some jobs found their prompt already encoded, so that stage is left out of every configuration's time. "
            "Sweep with prompt_cache=false to include it."
        )
    first, *others = cohort.members
    leads = [Lead(one, first) for one in others]
    if drifted := [lead.first for lead in leads if lead.drift > NOTABLE_DRIFT]:
        drift = max(lead.drift for lead in leads)
        yield (
            f"The machine's speed changed: the same work differs by up to {drift:.2f} times "
            f"between {first.label} and {_named(drifted)}. The table's times and ratios are as measured."
        )
    if unchecked := [lead.first for lead in leads if not lead.control_stages]:
        yield (
            f"No timed stage does the same work in {first.label} and in {_named(unchecked)}, so a change in the "
            f"machine's speed would go unnoticed. Only a lead of more than {UNSEEN_SLOWDOWN} times is believed."
        )
    jobs = [[job for case in cohort.cases for job in member.requests[case]] for member in cohort.members]
    cold = [one for one, runs in zip(cohort.members, jobs, strict=True) if 2 * sum(map(_is_cold, runs)) >= len(runs)]
    if cold:
        whose = "every configuration" if len(cold) == len(jobs) else _named(cold)
        yield (
            f"For {whose}, half or more of the times are of a first request after a load, which runs on cold caches. "
            "With repeats=4, only warm requests are timed."
        )
    devices = sorted({job.text("device") for runs in jobs for job in runs} - {""})
    if len(devices) > 1:
        yield f"The jobs ran on different devices: {', '.join(devices)}."


def verdict_detail(verdict: Verdict) -> str:
    """Says on which scores a configuration is worse, or what would settle its verdict."""
    return f"on {', '.join(verdict.worse_on)}" if verdict.worse_on else verdict.advice


def format_change(change: ScoreChange) -> str:
    if change.mean is None:
        return ""
    return f"{math.exp(change.mean):.2f}\N{MULTIPLICATION SIGN}" if change.is_ratio else f"{change.mean:+z.3g}"


def format_margin(change: ScoreChange) -> str:
    if change.margin is None:
        return "not known"
    return f"{math.exp(change.margin):.2f}\N{MULTIPLICATION SIGN}" if change.is_ratio else f"{change.margin:.3g}"


def format_seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _machine(comparison: Comparison) -> str:
    devices = sorted({job.text("device") for one in comparison.measured for job in one.finished} - {""})
    names = ["the CPU" if device == "CPU" else device for device in devices]
    return f" on {' and '.join(names)}" if names else ""


def _speed_up(lead: Lead) -> str:
    """Gives the lead without the part of it that came from a quieter machine."""
    if lead.slowdown > NOTABLE_DRIFT:
        return f"at equal machine speed about {lead.ratio / lead.slowdown:.2f} times as fast"
    return f"{lead.ratio:.2f} times as fast"


def _wins(lead: Lead) -> str:
    return f"ahead on {lead.wins} of {counted(lead.count, 'shared request')}"


def _doubt(lead: Lead) -> str:
    """Says why a lead is not believed."""
    if lead.is_disturbed and not lead.control_stages:
        return (
            f"no timed stage does the same work in both, so the machine's changing speed could explain a lead of "
            f"{lead.ratio:.2f} times; time them again in the opposite order to see whether it holds"
        )
    if lead.is_disturbed:
        first, second = (format_seconds(times.median()) for times in lead.control_times)
        stages = ", ".join(lead.control_stages)
        return (
            f"work that is the same in both ({stages}) took {first} and {second}, "
            "so the machine's changing speed could explain its lead"
        )
    hint = "; add seeds or repeats=4" if lead.count < _FEWEST_CLEAR else ""
    return f"it is {_wins(lead)}, which is too little to go by{hint}"


def _vote_findings(comparison: Comparison) -> Iterator[str]:
    if not comparison.tallies:
        return
    for first, second in combinations(comparison.measured, 2):
        if tally := comparison.tallies.get((first, second)):
            preferred = first if tally.wins > tally.losses else second
            result = f"{preferred.label} is preferred" if tally.is_clear else "Neither is clearly preferred"
            yield (
                f"Blind vote: {tally.wins} for {first.label}, {tally.losses} for {second.label}, and {tally.same} "
                f"the same. {result} (sign test, p = {tally.probability:.2g})."
            )


def _memory_finding(comparison: Comparison) -> str:
    place = "device" if any(job.number(MEMORY["device"]) for job in comparison.jobs) else "host"
    peaks = {one: one.by_request(MEMORY[place]) for one in comparison.measured}
    cohort = largest_cohort({one: values[values > 0].index for one, values in peaks.items()})
    if not cohort.members:
        return ""
    medians = {one: float(peaks[one].loc[list(cohort.cases)].median()) for one in cohort.members}
    least, *_, most = sorted(medians, key=medians.__getitem__)
    if medians[most] / medians[least] < _NOTABLE_MEMORY_RATIO:
        return f"Peak {place} memory differs by less than {_NOTABLE_MEMORY_RATIO - 1:.0%}."
    return (
        f"Peak {place} memory runs from {format_bytes(medians[least])} ({least.label}) "
        f"to {format_bytes(medians[most])} ({most.label})."
    )


def _family_finding(family: Family) -> str:
    closest = min(family.standings, key=lambda standing: standing.distance)
    members = _named([standing.configuration for standing in family.standings])
    return (
        f"Of {members}, which share their exact runs, {closest.configuration.label} stays closest to them "
        f"(distance {closest.distance:.3f})."
    )


def _is_cold(job: JobRow) -> bool:
    return job.fields.get("weight_cache.in_memory") is False and not job.number("repeats.count")


def _named(configurations: Sequence[Configuration]) -> str:
    names = [configuration.label for configuration in configurations[:_MAX_NAMED]]
    if len(configurations) > _MAX_NAMED:
        names.append(f"{len(configurations) - _MAX_NAMED} more")
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)
