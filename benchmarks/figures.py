"""What a benchmark returns. A ratio above 1 is in our favour."""


def rates(ours, peer, unit, what):
    return {"ours": ours, "peer": peer, "ratio": ours / peer, "unit": unit, "what": what}


def costs(ours, peer, unit, what):
    """Without a peer, there is no ratio."""
    return {"ours": ours, "peer": peer, "ratio": peer and peer / ours, "unit": unit, "what": what}


def failed(result, why):
    return result | {"ratio": None, "failed": why}


def describe(name, result, aim=None):
    numbers = [f"{n:.3g}" if n < 100 else f"{n:,.0f}" for n in (result["ours"], result["peer"]) if n is not None]
    parts = [f"{' against '.join(numbers)} {result['unit']}"]
    if result["ratio"]:
        parts.append(f"{result['ratio']:.3g}x" + (f" (aim: {aim}x)" if aim else ""))
    if "peak_mib" in result:
        parts.append(f"peak {result['peak_mib']:,.0f} MiB")
    failure = f"\n  FAILED: {result['failed']}" if "failed" in result else ""
    return f"{name}: {', '.join(parts)}\n  {result['what']}{failure}"
