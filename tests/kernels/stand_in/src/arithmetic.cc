// Floats are computed as doubles and rounded once. Approximate instructions are exact here.
#include "arithmetic.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>

namespace ptx {
namespace {

template <typename To, typename From>
To Reinterpret(From from) {
  To to{};
  memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

double ToDouble(Bits x, Type type) {
  if (type.kind == Type::kBfloat) return Reinterpret<float>(x << 16);
  if (type.bits == 16) return Reinterpret<_Float16>(x);
  return type.bits == 32 ? Reinterpret<float>(x) : Reinterpret<double>(x);
}

Bits FromDouble(double x, Type type) {
  if (type.kind == Type::kBfloat) {
    const Bits bits = Reinterpret<Bits>(static_cast<float>(x));
    return std::isnan(x) ? 0x7fff
                         : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // As in cuda_bf16.hpp.
  }
  if (type.bits == 16) return Reinterpret<Bits>(static_cast<_Float16>(x));
  return type.bits == 32 ? Reinterpret<Bits>(static_cast<float>(x)) : Reinterpret<Bits>(x);
}

double Clamped(const Instruction& instruction, double x) {
  if (instruction.has(mod_sat)) return x > 1 ? 1 : x > 0 ? x : 0;
  return instruction.has(mod_relu) && x < 0 ? 0 : x;
}

double OnDoubles(const Instruction& instruction, double a, double b, double c) {
  const bool nan_wins = instruction.has(mod_NaN) && (std::isnan(a) || std::isnan(b));
  switch (instruction.opcode) {
    case op_add: return a + b;
    case op_sub: return a - b;
    case op_mul: return a * b;
    case op_div: return a / b;
    case op_fma:
    case op_mad: return instruction.type.bits == 32 ? fmaf(a, b, c) : fma(a, b, c);
    case op_neg: return -a;
    case op_abs: return fabs(a);
    case op_min: return nan_wins ? NAN : fmin(a, b);
    case op_max: return nan_wins ? NAN : fmax(a, b);
    case op_sqrt: return sqrt(a);
    case op_rsqrt: return 1 / sqrt(a);
    case op_rcp: return 1 / a;
    case op_ex2: return exp2(a);
    case op_lg2: return log2(a);
    case op_sin: return sin(a);
    case op_cos: return cos(a);
    case op_tanh: return tanh(a);
    case op_copysign: return copysign(b, a);
    default: Fail("not implemented");
  }
}

Bits OnFloats(const Instruction& instruction, Bits a, Bits b, Bits c) {
  const Type type = instruction.type;
  const bool is_directed = instruction.has(mod_rz, mod_rm, mod_rp);
  if (is_directed)
    fesetround(instruction.has(mod_rz)   ? FE_TOWARDZERO
               : instruction.has(mod_rm) ? FE_DOWNWARD
                                         : FE_UPWARD);
  volatile double x = ToDouble(a, type);  // Volatile, so that the work stays under that rounding.
  volatile Bits result = FromDouble(
      Clamped(instruction, OnDoubles(instruction, x, ToDouble(b, type), ToDouble(c, type))), type);
  if (is_directed) fesetround(FE_TONEAREST);
  return result;
}

// Any 64-bit integer, signed or not.
__int128 Wide(Bits x, Type type) {
  return type.is_signed() ? __int128{Extended(x, type)} : __int128{LowBits(x, type.bits)};
}

Bits Convert(const Instruction& instruction, Bits a, Bits b) {
  const Type to = instruction.type, from = instruction.source_type;
  if (!from.is_float()) {
    const __int128 x = Wide(a, from);
    if (!to.is_float() && instruction.has(mod_sat)) Fail("not implemented");
    if (!to.is_float()) return Extended(x, to);
    return FromDouble(to.bits == 32 ? static_cast<float>(x) : static_cast<double>(x), to);
  }
  double x = ToDouble(a, from);
  if (instruction.has(mod_rni)) x = nearbyint(x);
  if (instruction.has(mod_rzi)) x = trunc(x);
  if (instruction.has(mod_rmi)) x = floor(x);
  if (instruction.has(mod_rpi)) x = ceil(x);
  if (to.is_float()) {
    const Bits first = FromDouble(Clamped(instruction, x), to);
    return to.lanes == 2 ? first << 16 | FromDouble(ToDouble(b, from), to) : first;
  }
  const long double end = ldexpl(1, to.bits - to.is_signed());
  return std::isnan(x) ? 0
                       : static_cast<__int128>(
                             std::clamp<long double>(x, to.is_signed() ? -end : 0, end - 1));
}

Bits Multiply(const Instruction& instruction, Bits a, Bits b, Bits c) {
  const Type type = instruction.type;
  const unsigned __int128 product = static_cast<unsigned __int128>(Wide(a, type)) * Wide(b, type);
  const Bits part = instruction.has(mod_hi) ? product >> type.bits : product;
  return LowBits(part + c, instruction.has(mod_wide) ? 2 * type.bits : type.bits);
}

// Each hexadecimal digit of `selector` picks one of eight bytes, or its sign.
Bits PermuteBytes(Bits bytes, Bits selector) {
  Bits result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const Bits byte = bytes >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

Bits ApplyTruthTable(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

Bits ReverseBits(Bits a, int count) {
  Bits result = 0;
  for (int i = 0; i < count; ++i) result |= (a >> i & 1) << (count - 1 - i);
  return result;
}

int LeadingZeros(Bits a, int count) {
  return LowBits(a, count) == 0 ? count : __builtin_clzll(LowBits(a, count)) - (64 - count);
}

// The result may have stray bits above its type's.
Bits OnIntegers(const Instruction& instruction, Bits a, Bits b, Bits c, Bits d) {
  const Type type = instruction.type;
  const uint32_t shift = b, bits = type.bits;
  switch (instruction.opcode) {
    case op_add: return a + b;
    case op_sub: return a - b;
    case op_div: return Wide(b, type) == 0 ? -1 : Wide(a, type) / Wide(b, type);
    case op_rem: return Wide(b, type) == 0 ? -1 : Wide(a, type) % Wide(b, type);
    case op_neg: return -a;
    case op_abs: return Extended(a, type) < 0 ? -a : a;
    case op_min:
    case op_max: {
      const Bits result = (Wide(a, type) < Wide(b, type)) == (instruction.opcode == op_min) ? a : b;
      return instruction.has(mod_relu) && Wide(result, type) < 0 ? 0 : result;
    }
    case op_and: return a & b;
    case op_or: return a | b;
    case op_xor: return a ^ b;
    case op_not: return ~a;
    case op_shl: return shift >= bits ? 0 : a << shift;
    case op_shr: return Wide(a, type) >> std::min(shift, 64u);
    case op_shf: {
      const uint32_t count = instruction.has(mod_clamp) ? std::min<uint32_t>(c, 32) : c & 31;
      const Bits both = b << 32 | LowBits(a, 32);
      return instruction.has(mod_l) ? both << count >> 32 : both >> count;
    }
    case op_popc: return __builtin_popcountll(LowBits(a, bits));
    case op_clz: return LeadingZeros(a, bits);
    case op_bfind: {
      const uint32_t zeros = LeadingZeros(Wide(a, type) < 0 ? ~a : a, bits);
      return zeros == bits ? 0xffffffff : instruction.has(mod_shiftamt) ? zeros : bits - 1 - zeros;
    }
    case op_brev: return ReverseBits(a, bits);
    case op_bfe: {
      const int length = c & 255;
      return length == 0 ? 0 : Extended(Wide(a, type) >> (b & 255), {type.kind, length});
    }
    case op_bfi: {
      const Bits mask = LowBits(-1, d & 255) << (c & 255);
      return (b & ~mask) | (a << (c & 255) & mask);
    }
    case op_prmt: return PermuteBytes(b << 32 | LowBits(a, 32), c);
    case op_lop3: return ApplyTruthTable(a, b, c, d);
    default: Fail("not implemented");
  }
}

}  // namespace

Bits Compute(const Instruction& instruction, Bits a, Bits b, Bits c, Bits d) {
  const Type type = instruction.type;
  const Opcode opcode = instruction.opcode;
  if (opcode == op_selp) return c & 1 ? a : b;
  if (opcode == op_cvt) return Convert(instruction, a, b);
  if (opcode == op_testp && instruction.has(mod_finite)) return std::isfinite(ToDouble(a, type));
  if (opcode == op_testp && instruction.has(mod_infinite)) return std::isinf(ToDouble(a, type));
  if (type.is_float()) {
    const Bits low = OnFloats(instruction, a, b, c);
    return type.lanes == 2 ? low | OnFloats(instruction, a >> 16, b >> 16, c >> 16) << 16 : low;
  }
  if (opcode == op_mul || opcode == op_mad || opcode == op_mul24)
    return Multiply(instruction, a, b, c);
  return LowBits(OnIntegers(instruction, a, b, c, d), type.bits);
}

bool Compare(const Instruction& is, Bits a, Bits b, Type type) {
  bool is_less, is_greater;
  if (type.is_float()) {
    const double x = ToDouble(a, type), y = ToDouble(b, type);
    if (std::isunordered(x, y))
      return is.has(mod_equ, mod_neu, mod_ltu, mod_leu, mod_gtu, mod_geu, mod_nan);
    is_less = x<y, is_greater = x> y;
  } else {
    is_less = Wide(a, type)<Wide(b, type), is_greater = Wide(a, type)> Wide(b, type);
  }
  if (is_less)
    return is.has(mod_num, mod_ne, mod_neu, mod_lt, mod_ltu, mod_lo, mod_le, mod_leu, mod_ls);
  if (is_greater)
    return is.has(mod_num, mod_ne, mod_neu, mod_gt, mod_gtu, mod_hi, mod_ge, mod_geu, mod_hs);
  return is.has(mod_num, mod_eq, mod_equ, mod_le, mod_leu, mod_ls, mod_ge, mod_geu, mod_hs);
}

Bits Reduce(const Instruction& instruction, Bits a, Bits b) {
  if (instruction.has(mod_exch)) return b;
  if (instruction.has(mod_inc))
    return Wide(a, instruction.type) < Wide(b, instruction.type) ? a + 1 : 0;
  static const std::pair<Modifier, Opcode> kOperations[] = {{mod_add, op_add}, {mod_min, op_min},
                                                            {mod_max, op_max}, {mod_and, op_and},
                                                            {mod_or, op_or},   {mod_xor, op_xor}};
  for (auto [modifier, opcode] : kOperations) {
    if (instruction.has(modifier)) return Compute({opcode, 0, instruction.type}, a, b, 0, 0);
  }
  Fail("not implemented");
}

}  // namespace ptx
