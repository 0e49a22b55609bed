import re
import sys
from typing import Annotated

from convserve.errors import BundleError, InputError
from convserve.flags import DEFAULT_STORE, SWITCH, DeviceFlag, ModelName, StoreFlag, Tables
from convserve.store.manifest import Bundle
from convserve.store.versions import Default, Store, difference


def models(*, store: StoreFlag = DEFAULT_STORE) -> None:
    """List the models and versions in the store."""
    shelf = Store(store)
    rows = [["MODEL", "DEFAULT", "INPUT", "CLASSES", "VALIDATION", "CREATED"]]
    problems = []
    for name in shelf.names():
        try:
            default, versions = shelf.default(name), shelf.versions(name)
        except (BundleError, OSError) as error:
            problems.append(f"Error: {error}")
            continue
        for version in versions:
            try:
                rows.append(_row(shelf.open(name, version), default))
            except BundleError as error:
                problems.append(f"Error: {error}")
    if len(rows) > 1:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")
    elif not problems:
        print(f"There are no models in {shelf}. Make one with convserve train or convserve demo.")
    if problems:
        sys.exit("\n".join(problems))


def _row(bundle: Bundle, default: Default) -> list[str]:
    manifest = bundle.manifest
    accuracy = manifest.metrics.get("validation_accuracy")
    return [
        str(bundle),
        _role(bundle.version, default),
        f"{manifest.input.kind} {'x'.join(map(str, manifest.input.shape))}" + ", int8" * (manifest.precision == "int8"),
        str(len(manifest.labels)),
        "" if accuracy is None else f"{accuracy:.2%}",
        manifest.created,
    ]


def _role(version: str, default: Default) -> str:
    if version == default.version:
        return "pinned" if default.pinned else "yes"
    return default.trial.describe() if default.trial and default.trial.version == version else ""


def promote(
    name: ModelName,
    /,
    *,
    share: str | None = None,
    shadow: Annotated[bool, SWITCH] = False,
    if_better: str | None = None,
    table: Tables = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
) -> None:
    """Make a version the default, and pin it. Or try it beside the default, until the next promote.

    Args:
        share: Let it answer this share of the requests that name no version, such as 10%.
        shadow: Run it on the default's requests without letting it answer.
        if_better: Promote only if the version beats the default on this labelled data. Exits with 1 if not.
    """
    shelf = Store(store)
    if not name.partition(":")[2]:
        raise InputError(f"Say which version, as {name.rstrip(':')}:VERSION. convserve models lists them.")
    if share is not None and shadow:
        raise InputError("Give --share or --shadow, not both. A version with a share is compared with the default too.")
    fraction = 0.0 if share is None else _fraction(share)
    bundle = shelf.find(name)
    if if_better and shelf.default(bundle.name).version not in (None, bundle.version):
        from convserve.cli.predict import located
        from convserve.predictor import Predictor
        from convserve.reports.evaluation import evaluate

        results = []
        for rival in (shelf.open(bundle.name), bundle):
            results.append(evaluate(Predictor(rival, device=device), located(if_better), table))
            print(f"{rival} {results[-1].describe()}")
        old, new = (result.accuracy for result in results)
        if new <= old:
            sys.exit(f"{bundle} is not better, so the default stays.")
    ended = _trial_to_end(shelf, bundle)
    if fraction or shadow:
        _start_trial(shelf, bundle, fraction)
    else:
        shelf.promote(bundle)
        print(f"{bundle} is the default, and stays so until the next promote.")
    if ended:
        print(f"The trial of {bundle.name}:{ended} has ended.")


def _fraction(share: str) -> float:
    """The percent sign is required, since 0.5 could mean a half or half a percent."""
    if not re.fullmatch(r"\d*\.?\d+%", share) or not 0 < float(share[:-1]) < 100:
        raise InputError(f"--share takes a percentage above 0 and below 100, such as 10%, not {share!r}.")
    return float(share[:-1]) / 100


def _trial_to_end(shelf: Store, promoted: Bundle) -> str | None:
    try:
        trial = shelf.default(promoted.name).trial
    except BundleError:  # Promoting is how a damaged default.json is mended.
        return None
    return trial.version if trial and trial.version != promoted.version else None


def _start_trial(shelf: Store, bundle: Bundle, share: float) -> None:
    default = shelf.open(bundle.name)
    takes = bundle.manifest.input.kind
    if takes != default.manifest.input.kind:
        raise InputError(f"{bundle} takes {takes}s and {default} does not, so they cannot answer the same requests.")
    shelf.start_trial(bundle, share)
    if share:
        print(f"{bundle} answers {100 * share:g}% of the requests that name no version, and {default} the rest.")
    else:
        print(f"{bundle} runs in the shadow of {default}, which still gives every answer.")
    if surprise := difference(default, bundle):
        print(f"Note that {surprise}.")
    print(f"This holds in convserve serve until the next promote. To go back: convserve promote {default}")
