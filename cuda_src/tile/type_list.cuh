// Compile-time lists, for the layers and encoding steps that a generated config names.
#pragma once

#include "tile/number_formats.cuh"

namespace ngpnet {

template <bool Condition, class A, class B> struct Choice {
  using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using Type = B;
};
template <bool Condition, class A, class B> using Choose = typename Choice<Condition, A, B>::Type;

template <int I> struct Index {
  static constexpr int value = I;
};

// Calls visit(Index<First>), visit(Index<First + 1>) and so on, up to but without End. The calls are siblings:
// nested in each other, each would be optimised again for every one before it.
template <int First, int End, int... Later> struct Indices : Indices<First, End - 1, End - 1, Later...> {};
template <int First, int... All> struct Indices<First, First, All...> {
  template <class Visit> static NGPNET_FN void for_each(const Visit& visit) { (visit(Index<All>()), ...); }
};

template <int End, int First = 0, class Visit> NGPNET_FN void for_each_index(const Visit& visit) {
  Indices<First, greatest(First, End)>::for_each(visit);
}

template <int I, class... Types> struct Element;
template <int I, class First, class... Rest> struct Element<I, First, Rest...> : Element<I - 1, Rest...> {};
template <class First, class... Rest> struct Element<0, First, Rest...> {
  using Type = First;
};

template <class... Types> struct List {
  static constexpr int size = sizeof...(Types);
  template <int I> using At = typename Element<I, Types...>::Type;
  template <class Visit> static NGPNET_FN void for_each(const Visit& visit) { (visit(Types()), ...); }
};

template <int I, class Item> struct Numbered {
  Item item;
};

// One Item<I> for each I from `First` up to but without `End`.
template <template <int> class Item, int End, int First = 0>
struct Tuple : Numbered<First, Item<First>>, Tuple<Item, End, First + 1> {
  template <int I> NGPNET_FN Item<I>& at() { return static_cast<Numbered<I, Item<I>>&>(*this).item; }
  template <int I> NGPNET_FN const Item<I>& at() const { return static_cast<const Numbered<I, Item<I>>&>(*this).item; }
};
template <template <int> class Item, int End> struct Tuple<Item, End, End> {};

}  // namespace ngpnet
