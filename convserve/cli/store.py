import sys

from convserve.errors import BundleError, InputError
from convserve.flags import DEFAULT_STORE, DeviceFlag, ModelName, StoreFlag, Tables
from convserve.store.manifest import Bundle
from convserve.store.versions import Default, Store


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
        "" if bundle.version != default.version else "pinned" if default.pinned else "yes",
        f"{manifest.input.kind} {'x'.join(map(str, manifest.input.shape))}" + ", int8" * (manifest.precision == "int8"),
        str(len(manifest.labels)),
        "" if accuracy is None else f"{accuracy:.2%}",
        manifest.created,
    ]


def promote(
    name: ModelName,
    /,
    *,
    if_better: str | None = None,
    table: Tables = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
) -> None:
    """Make a version the default, and pin it.

    Args:
        if_better: Promote only if the version beats the default on this labelled data. Exits with 1 if not.
    """
    shelf = Store(store)
    if not name.partition(":")[2]:
        raise InputError(f"Say which version, as {name.rstrip(':')}:VERSION. convserve models lists them.")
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
    shelf.promote(bundle)
    print(f"{bundle} is the default, and stays so until the next promote.")
