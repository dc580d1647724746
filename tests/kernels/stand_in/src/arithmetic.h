// The instructions that compute a value from registers alone.
#ifndef STAND_IN_ARITHMETIC_H_
#define STAND_IN_ARITHMETIC_H_

#include "ptx.h"

namespace ptx {

inline Bits LowBits(Bits x, int count) { return count >= 64 ? x : x & ((Bits{1} << count) - 1); }

// Extends a value of an integer type to 64 bits, with its sign if it has one.
inline int64_t Extended(Bits x, Type type) {
  if (!type.is_signed()) return LowBits(x, type.bits);
  return static_cast<int64_t>(x << (64 - type.bits)) >> (64 - type.bits);
}

// The result of an instruction, given its sources in order.
Bits Compute(const Instruction& instruction, Bits a, Bits b, Bits c, Bits d);

// The comparison of `setp` or `set`.
bool Compare(const Instruction& instruction, Bits a, Bits b, Type type);

// The operation that a modifier of `atom`, `red` or `redux` names.
Bits Reduce(const Instruction& instruction, Bits a, Bits b);

}  // namespace ptx

#endif  // STAND_IN_ARITHMETIC_H_
