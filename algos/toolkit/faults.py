"""The messages of `Fault` in algos/include/params.cuh, in its order: whom a kernel names, and what is wrong."""

from ...handle.cuda.faults import messages

messages += (
    ("sequence", "its length in seqlens_* or cu_seqlens_* is negative, past its tensor, or over max_seqlen_*"),
    ("sequence", "its row of page_table or v_page_table holds a page number outside the pool"),
    (
        "sequence",
        "its length in cache_seqlens or seqlens_k, with any new tokens, does not fit the cache or the rotary tables",
    ),
    ("sequence", "cache_indirection gives it a beam that does not exist"),
    ("output channel", "its filter_scale is not positive and finite"),
)
