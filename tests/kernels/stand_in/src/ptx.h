// A PTX module, as the parser leaves it for the machine.
#ifndef STAND_IN_PTX_H_
#define STAND_IN_PTX_H_

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

using Bits = uint64_t;  // What a register holds, whatever its type.

[[noreturn]] inline void Fail(const std::string& why) { throw std::runtime_error(why); }

// clang-format off
#define PTX_OPCODES(X)                                                                          \
  X(mov) X(ld) X(st) X(cvta) X(cvt) X(atom) X(red)                                              \
  X(add) X(sub) X(mul) X(mad) X(fma) X(div) X(rem) X(neg) X(abs) X(min) X(max)                  \
  X(sqrt) X(rsqrt) X(rcp) X(ex2) X(lg2) X(sin) X(cos) X(tanh) X(copysign)                       \
  X(and) X(or) X(xor) X(not) X(shl) X(shr) X(shf) X(popc) X(clz) X(brev) X(bfe) X(bfi) X(bfind) \
  X(prmt) X(lop3) X(mul24) X(setp) X(set) X(selp) X(testp)                                      \
  X(bra) X(brx) X(call) X(ret) X(exit) X(trap) X(bar) X(barrier) X(shfl) X(vote) X(redux)       \
  X(membar) X(fence) X(griddepcontrol) X(prefetch) X(unknown)

// The words after an opcode's dots that change what it does here. Others, like `nc`, are ignored.
#define PTX_MODIFIERS(X)                                                                        \
  X(to) X(global) X(shared) X(local) X(param)                                                   \
  X(lo) X(hi) X(wide) X(sat) X(relu) X(NaN) X(rz) X(rm) X(rp) X(rni) X(rzi) X(rmi) X(rpi)       \
  X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(ls) X(hs) X(equ) X(neu) X(ltu) X(leu) X(gtu) X(geu)     \
  X(num) X(nan) X(and) X(or) X(xor) X(add) X(min) X(max) X(cas) X(exch) X(inc)                  \
  X(up) X(down) X(bfly) X(ballot) X(any) X(warp) X(red) X(l) X(clamp) X(finite) X(infinite)     \
  X(shiftamt)
// clang-format on

#define PTX_OPCODE(name) op_##name,
#define PTX_MODIFIER(name) mod_##name,
enum Opcode { PTX_OPCODES(PTX_OPCODE) };
enum Modifier { PTX_MODIFIERS(PTX_MODIFIER) };

struct Type {
  enum Kind { kNone, kUnsigned, kSigned, kFloat, kBfloat } kind = kNone;
  int bits = 0;
  int lanes = 1;  // 2 for a pair of 16-bit floats.

  bool is_float() const { return kind == kFloat || kind == kBfloat; }
  bool is_signed() const { return kind == kSigned; }
  int bytes() const { return bits / 8 * lanes; }
};

// A register plus a constant, either of which may be absent. Or a list, or a name.
struct Operand {
  int reg = -1;
  Bits value = 0;
  bool is_negated = false;
  bool is_in_frame = false;  // An address in the thread's local memory.
  std::vector<Operand> list;
  std::string name;
};

struct Instruction {
  Opcode opcode;
  uint64_t modifiers = 0;
  Type type, source_type;
  Operand guard;
  std::vector<Operand> operands;
  int target = 0;    // Of a branch.
  std::string text;  // For messages.

  template <typename... Modifiers>
  bool has(Modifiers... any) const {
    return ((modifiers >> any & 1) || ...);
  }
};

struct Variable {
  Bits address;
  int size;
};

struct Module;

struct Function {
  std::string name;
  const Module* module;
  int start = -1;  // Its first instruction.
  int shared_bytes = 0, parameter_bytes = 0, most_threads = 1024;
  std::vector<Variable> parameters, results;
};

// The first registers are x, y and z of %tid, %ntid, %ctaid and %nctaid, then %laneid and a sink.
constexpr int kSpecialRegisters = 14;
constexpr int kDynamicSharedStart = 1 << 16;

struct Module {
  std::vector<Instruction> code;
  std::map<std::string, Function> functions;
  std::map<std::string, Variable> globals;
  int registers = kSpecialRegisters, local_bytes = 0;
};

// `allocate` gives zeroed memory for the module's global variables.
void Parse(const char* text, void* (*allocate)(size_t), Module* module);

}  // namespace ptx

#endif  // STAND_IN_PTX_H_
