// Beside `key_slots`, DecodeAttn's lengths say only which sequences are idle, and which are bad.
#pragma once
#include "../shared/sequences.cuh"

namespace ok {

// All is null for FusedAttnForward.
struct SlotUsers {
  Sequences lengths;  // after the append, if there is one
  TensorRef given_lengths;
};

__forceinline__ bool is_valid_user(const SlotUsers& users, int sequence) {
  return !users.given_lengths.data || find_sequence(users.lengths, sequence).valid;
}

__forceinline__ bool has_slots(const SlotUsers& users, int sequence) {
  return !users.given_lengths.data ||
         (*element<int>(users.given_lengths, sequence) >= 0 && is_valid_user(users, sequence));
}

}  // namespace ok
