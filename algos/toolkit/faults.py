"""The messages of `Fault` in algos/include/params.cuh, in its order: whom a kernel names, and what is wrong."""

from ...handle.cuda.faults import messages

messages += (
    ("sequence", "its length in seqlens_* or cu_seqlens_* is negative, past its tensor, or over max_seqlen_*"),
    ("sequence", "its row of page_table or v_page_table holds a page number outside the pool, or key_slots a slot"),
    (
        "sequence",
        "its length in cache_seqlens or seqlens_k, with any new tokens, does not fit the cache or the rotary tables",
    ),
    ("sequence", "cache_indirection gives it a beam that does not exist"),
    ("output channel", "its filter_scale is not positive and finite"),
    ("sequence", "a value of k_scale or v_scale that it uses is not positive and finite"),
    ("sequence", "shared_prefix is negative, covers a key that one of its queries does not see, or a page of its own"),
    ("sequence", "positions gives one of its tokens a position outside the rotary tables"),
    ("token", "its slot is outside the cache, or its position or scale is bad"),
)
