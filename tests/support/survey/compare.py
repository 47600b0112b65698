"""Runs one model type with "oprkit" and with "eager", on each form of input."""

import contextlib
import functools
import inspect
import itertools
import signal
from typing import NamedTuple

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

import oprkit as ok

from . import inputs, models
from .special_models import PACKED_AS_IN_EAGER, REFERENCES

TOLERANCE = 1e-3
SECONDS_AN_ATTEMPT = 10
DOCUMENTS = [[5, 1, 6], [3, 9]]


class NotBuiltError(Exception):
    """No tiny instance could be made that eager runs."""


class Case(NamedTuple):
    run: object
    """Takes a model, and gives the tensors to compare."""
    reference: object = None
    """The same for eager, if it differs."""


@contextlib.contextmanager
def time_limit(seconds):
    """Of this process's own time, so that a busy machine changes no outcome."""

    def stop(*_):
        raise TimeoutError(f"it took over {seconds} s")

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def call(model, **keywords):
    torch.manual_seed(2)  # some models draw noise or masks in evaluation too
    return model(**{name: x.clone() if torch.is_tensor(x) else x for name, x in keywords.items()})


def floats(outputs):
    """All but attention weights, which eager may give unasked."""
    leaves = (x for path, x in tree_leaves_with_path(outputs) if "attentions" not in keystr(path))
    return [x for x in leaves if torch.is_tensor(x) and x.is_floating_point() and x.numel()]


def _working_inputs(model, failures):
    found = {}
    for kind, options in inputs.candidates(model).items():
        for make in options:
            try:
                keywords = make()
                results = floats(call(model, **keywords))
                assert results, "no output"
                assert not results[0].isnan().any(), "NaN"
            except TimeoutError:
                raise
            except Exception as error:
                failures.append(error.with_traceback(None))
            else:
                found[kind] = keywords
                break
    return found


@torch.no_grad()
def tiny_eager(model_type):
    """The smallest instance that eager runs, its config, and the inputs of each kind that it takes."""
    try:
        kind = models.model_class(model_type)
    except ImportError as error:
        raise NotBuiltError(f"ImportError: {error.__cause__}") from error
    if kind is None:
        raise NotBuiltError("it has no model class")
    failures, tried, earlier = [], [], None
    for make_config in models.configs(model_type):
        try:
            with time_limit(SECONDS_AN_ATTEMPT):
                if (config := make_config()).to_dict() in tried:
                    continue
                tried.append(config.to_dict())
                models.check_size(kind, config)
                model, errors = models.build(kind, config, REFERENCES.get(model_type, "eager")), []
                if found := _working_inputs(model, errors):
                    return model, config, found
            failures += errors
            if (messages := {str(each) for each in errors}) == earlier or not errors:
                break  # the inputs are at fault, not the sizes
            earlier = messages
        except Exception as error:
            failures.append(error)
    reasons = dict.fromkeys(f"{type(each).__name__}: {' '.join(str(each).split())[:200]}" for each in failures)
    raise NotBuiltError(" | ".join(reasons) or "its inputs are unknown")


def _padded(keywords, side, accepted):
    """The second row is padded. What the model gives for the padding itself is not compared."""
    sequences = ("input_ids", "inputs_embeds", "input_values", "input_features")
    main = next((keywords[name] for name in sequences if name in keywords), None)
    name = next((each for each in ("attention_mask", "input_features_mask", "padding_mask") if each in accepted), None)
    if main is None or name is None:
        return None
    masks = {name: keywords.get(name, main)}
    if "decoder_input_ids" in keywords and "decoder_attention_mask" in accepted.keys() - keywords.keys():
        masks["decoder_attention_mask"] = keywords["decoder_input_ids"]
    for name, tokens in masks.items():
        length = tokens.shape[-1 if tokens.shape[1] == 1 else 1]
        padding = length // 4 if length > 32 else 2
        real = torch.arange(length) < torch.tensor([[length], [length - padding]])
        masks[name] = (real.flip(1) if side == "left" else real).long()

    def real_part(x):
        # Where the model changes the number of tokens, those on the left are still the padding.
        unaligned = x[:, x.shape[1] // 2 :] if side == "left" and x.ndim == 3 else x
        return next((x[mask.bool()] for mask in reversed(masks.values()) if x.shape[:2] == mask.shape), unaligned)

    return Case(lambda model: [real_part(x) for x in floats(call(model, **keywords | masks))])


def _cached(ids):
    """A left-padded prompt, then a chunk, then one token."""
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [3]])).long()

    def run(model):
        cache, results = {}, []
        for first, end in ((0, 8), (8, 11), (11, 12)):
            out = call(model, input_ids=ids[:, first:end], attention_mask=mask[:, :end], use_cache=True, **cache)
            name = "cache" if "cache" in out else "past_key_values"
            cache = {name: out[name]}
            results.append(floats(out)[0][:, -1])
        return results

    return Case(run)


def _packed(keywords):
    """Each way to say that a row holds several documents. The reference is eager on each alone."""
    ids, others = keywords["input_ids"], {name: x for name, x in keywords.items() if name != "input_ids"}
    lengths = [length for row in DOCUMENTS for length in row]
    positions = torch.cat([torch.arange(length) for length in lengths]).view_as(ids)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    bounds = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 9, "max_length_k": 9}
    numbers = (positions.view(1, -1) == 0).cumsum(1).int() - 1
    real = torch.arange(ids.shape[1]) < torch.tensor([[12], [10]])

    documents, first = ids.flatten().split(lengths), {name: x[:1] for name, x in others.items()}

    @functools.cache
    def alone(model, index, length, has_positions):
        places = {"position_ids": torch.arange(length)[None]} if has_positions else {}
        result = floats(call(model, input_ids=documents[index][None, :length], **places, **first))[0][0]
        assert len(result) == length, "the output is not one for each token"
        return result

    def case(shape, padding=0, **packing):
        rest, sizes = {name: x[: shape[0]] for name, x in others.items()}, [*lengths[:-1], lengths[-1] - padding]

        def together(model):
            return [floats(call(model, input_ids=ids.view(shape), **packing, **rest))[0].flatten(0, 1)[: sum(sizes)]]

        def apart(model):
            return [torch.cat([alone(model, *each, "position_ids" in packing) for each in enumerate(sizes)])]

        return Case(together, apart)

    return {
        "packed by positions": case(ids.shape, position_ids=positions),
        "packed without a cache": case(ids.shape, position_ids=positions, use_cache=False),
        "packed and padded": case(ids.shape, 2, position_ids=positions * real, attention_mask=real.long()),
        "packed by a collator": case((1, -1), position_ids=positions.view(1, -1), seq_idx=numbers, **bounds),
        "packed by offsets": case((1, -1), **bounds),
        "packed by offsets in padded rows": case(ids.shape, 2, attention_mask=real.long(), **bounds),
    }


def cases(model, found):
    accepted, named = inspect.signature(model.forward).parameters, {}
    for kind, keywords in found.items():
        named[f"{kind} plain"] = Case(lambda model, keywords=keywords: floats(call(model, **keywords)))
        for side in ("left", "right"):
            if case := _padded(keywords, side, accepted):
                named[f"{kind} {side}-padded"] = case
    if "text" in found and set(found["text"]) <= {"input_ids", "decoder_input_ids"}:
        named |= _packed(found["text"])
        if model.config.model_type in PACKED_AS_IN_EAGER:
            named["packed without a cache"] = Case(named["packed without a cache"].run)
        if len(found["text"]) == 1:
            named["text cached"] = _cached(found["text"]["input_ids"])
    return named


def error_of(found, expected):
    """The worst over the outputs, each as a share of its largest magnitude."""
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        valid = theirs.isfinite() & (theirs.abs() < 1e30)
        if valid.any():
            error = (ours - theirs)[valid].abs().max() / theirs[valid].abs().max().clamp_min(1e-12)
            errors.append(float(error.nan_to_num(torch.inf)))
    return max(errors)


def _result_or_none(function, model):
    with contextlib.suppress(Exception):
        return function(model)


def _outcome(case, ours, eager):
    try:
        found = case.run(ours)
    except ok.OprkitError as refusal:
        is_valid = case.reference is not None or _result_or_none(case.run, eager) is not None
        return f"refused: {refusal}" if is_valid else "eager cannot"
    except Exception as crash:
        return "eager cannot" if _result_or_none(case.run, eager) is None else f"WRONG: {crash!r}"
    if (expected := _result_or_none(case.reference or case.run, eager)) is None:
        return "eager cannot"
    return "equal" if (error := error_of(found, expected)) <= TOLERANCE else f"WRONG: off by {error:.2g}"


@torch.no_grad()
def compare(model_type):
    """For each form of input: "equal", "eager cannot", "refused: ..." or "WRONG: ..."."""
    eager, config, found = tiny_eager(model_type)
    ours = models.build(type(eager), config, "oprkit")
    ours.load_state_dict(eager.state_dict())
    with time_limit(10 * SECONDS_AN_ATTEMPT):
        return {name: _outcome(case, ours, eager) for name, case in cases(eager, found).items()}
