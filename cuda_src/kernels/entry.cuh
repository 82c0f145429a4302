// What every generated entry point is made of. The executor passes 64-bit words, and the entry
// point binds each to a named member of its kernel's arguments; the others stay zero.
//
// A launch may hold many fields. Binding moves each pointer on to the block's own field, so no kernel knows of them.
#pragma once

#include "tile/ptx.cuh"

namespace ngpnet {

// The compiler takes a pointer among a kernel's parameters to be global, and an integer not.
template <int N> struct Words {
  void* at[N];
};

template <int N, int Strided> struct StridedWords : Words<N> {
  u32 strides[Strided];  // of the first words, in bytes from one field to the next
};

template <class T> NGPNET_FN void bind(T*& member, void* word, u32 stride) {
  member = reinterpret_cast<T*>(static_cast<char*>(word) + u64(field_index()) * stride);
}
template <class T> NGPNET_FN void bind(T& member, void* word, u32) { member = T(u64(word)); }
template <class T> NGPNET_FN void point_at(const T*& member, void* const& word) {
  member = reinterpret_cast<const T*>(&word);
}

}  // namespace ngpnet
