// Blocks run one after another. In a block, a warp runs on alone until it meets a block barrier,
// and in a warp, a lane until it meets an exchange. So a missing barrier gives wrong results.
#include "machine.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_map>

#include "arithmetic.h"

namespace ptx {
namespace {

constexpr int kWarp = 32, kSectorBytes = 32;

struct Thread {
  enum State { kReady, kInExchange, kAtBarrier, kDone };

  Bits* registers;
  char* local;
  int index, next;  // In its block, and its next instruction.
  State state = kReady;
  uint64_t steps = 0;
  std::vector<int> returns;
  std::unordered_map<int, int> visits;  // How often it has run each access to global memory.

  Bits Read(const Operand& operand) const {
    if (operand.reg < 0) return operand.value;
    return operand.is_negated ? !(registers[operand.reg] & 1)
                              : registers[operand.reg] + operand.value;
  }
  void Write(const Operand& operand, Bits value) { registers[operand.reg] = value; }
};

// An operand is a list, or stands for a list of itself.
int Length(const Operand& operand) { return std::max<int>(1, operand.list.size()); }
const Operand& Element(const Operand& operand, int i) {
  return operand.list.empty() ? operand : operand.list[i];
}

class Machine {
 public:
  Machine(const Launch& launch, const Options& options)
      : launch_(launch),
        options_(options),
        kernel_(*launch.kernel),
        module_(*kernel_.module),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]),
        frame_bytes_((module_.local_bytes + 63) / 64 * 64),
        registers_(threads_.size() * module_.registers, 0xdeadbeefdeadbeef),
        local_(threads_.size() * frame_bytes_ + 64),
        shared_(kDynamicSharedStart + launch.dynamic_shared_bytes) {}

  Totals Run() {
    const uint64_t blocks = uint64_t{launch_.grid[0]} * launch_.grid[1] * launch_.grid[2];
    for (uint64_t turn = 0; turn < blocks; ++turn) RunBlock(InTurn(turn, blocks));
    return totals_;
  }

 private:
  uint64_t InTurn(uint64_t turn, uint64_t count) const {
    return options_.is_reversed ? count - 1 - turn : turn;
  }
  const Instruction& LastOf(const Thread& thread) const { return module_.code[thread.next - 1]; }

  // Blocks and warps.

  void StartThreads(uint64_t block) {
    const auto &size = launch_.block, &grid = launch_.grid;
    for (unsigned i = 0; i < threads_.size(); ++i) {
      threads_[i] = {&registers_[size_t{i} * module_.registers], &local_[i * frame_bytes_],
                     static_cast<int>(i), kernel_.start};
      const Bits special[] = {i % size[0],
                              i / size[0] % size[1],
                              i / size[0] / size[1],
                              size[0],
                              size[1],
                              size[2],
                              block % grid[0],
                              block / grid[0] % grid[1],
                              block / grid[0] / grid[1],
                              grid[0],
                              grid[1],
                              grid[2],
                              i % kWarp};
      memcpy(threads_[i].registers, special, sizeof special);
    }
  }

  void RunBlock(uint64_t block) {
    StartThreads(block);
    memset(shared_.data(), 0xff, kernel_.shared_bytes);  // What was never written reads as NaN.
    memset(shared_.data() + kDynamicSharedStart, 0xff, launch_.dynamic_shared_bytes);
    const int count = threads_.size(), warps = (count + kWarp - 1) / kWarp;
    for (bool any_waits = true; any_waits;) {
      for (int turn = 0; turn < warps; ++turn) {
        const int first = kWarp * InTurn(turn, warps);
        RunWarp(&threads_[first], std::min(kWarp, count - first), block);
      }
      any_waits = false;
      for (Thread& thread : threads_) {
        if (thread.state == Thread::kInExchange) Fail("deadlock at " + LastOf(thread).text);
        if (thread.state == Thread::kAtBarrier) thread.state = Thread::kReady, any_waits = true;
      }
    }
    for (const Thread& thread : threads_) {
      totals_.instructions += thread.steps;
      totals_.busiest_thread = std::max(totals_.busiest_thread, thread.steps);
    }
    sectors_.clear();
  }

  void RunWarp(Thread* warp, int lanes, uint64_t block) {
    for (bool may_go_on = true; may_go_on;) {
      for (int turn = 0; turn < lanes; ++turn) {
        Thread& thread = warp[InTurn(turn, lanes)];
        try {
          while (thread.state == Thread::kReady) Step(thread);
        } catch (const std::exception& error) {
          Fail(std::string(error.what()) + " at `" + LastOf(thread).text + "`, block " +
               std::to_string(block) + ", thread " + std::to_string(thread.index));
        }
      }
      may_go_on = false;
      for (int lane = 0; lane < lanes; ++lane) {
        if (warp[lane].state == Thread::kInExchange) may_go_on |= TryExchange(warp, lanes, lane);
      }
    }
  }

  // Carries out the exchange at which lane `first` waits, if all of its mask have come or exited.
  bool TryExchange(Thread* warp, int lanes, int first) {
    auto mask_of = [&](int lane) -> uint32_t {
      return warp[lane].Read(LastOf(warp[lane]).operands.back());
    };
    const Instruction& instruction = LastOf(warp[first]);
    const uint32_t mask = mask_of(first);
    if (!(mask >> first & 1)) Fail("a lane is not in its own mask at " + instruction.text);
    uint32_t present = 0, votes = 0;
    Bits offered[kWarp] = {};
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(mask >> lane & 1) || warp[lane].state == Thread::kDone) continue;
      if (warp[lane].state != Thread::kInExchange) return false;
      const Instruction& own = LastOf(warp[lane]);
      if (own.opcode != instruction.opcode || mask_of(lane) != mask) return false;
      if (own.operands.size() > 1) offered[lane] = warp[lane].Read(own.operands[1]);
      present |= 1u << lane, votes |= (offered[lane] & 1) << lane;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(present >> lane & 1)) continue;
      Thread& thread = warp[lane];
      const Instruction& own = LastOf(thread);
      thread.state = Thread::kReady;
      if (own.opcode == op_shfl) Shuffle(thread, own, offered, present);
      if (own.opcode == op_vote)
        thread.Write(own.operands[0], own.has(mod_ballot) ? votes
                                      : own.has(mod_any)  ? votes != 0
                                                          : votes == present);
      if (own.opcode != op_redux) continue;
      Bits total = offered[first];
      for (int other = 0; other < lanes; ++other) {
        if (other != first && present >> other & 1) total = Reduce(own, total, offered[other]);
      }
      thread.Write(own.operands[0], total);
    }
    return true;
  }

  static void Shuffle(Thread& thread, const Instruction& instruction, const Bits* offered,
                      uint32_t present) {
    const int lane = thread.index % kWarp, b = thread.Read(instruction.operands[2]) & 31,
              c = thread.Read(instruction.operands[3]);
    const int segment = c >> 8 & 31, limit = (lane & segment) | (c & 31 & ~segment);
    int source = (lane & segment) | (b & ~segment);
    if (instruction.has(mod_up)) source = lane - b;
    if (instruction.has(mod_down)) source = lane + b;
    if (instruction.has(mod_bfly)) source = lane ^ b;
    const bool is_inside = instruction.has(mod_up) ? source >= limit : source <= limit;
    if (!is_inside) source = lane;
    // A lane that takes no part gives an undefined value on a card, and NaN here.
    const Operand& result = instruction.operands[0];
    thread.Write(Element(result, 0), present >> source & 1 ? offered[source] : 0xffffffff);
    if (Length(result) > 1) thread.Write(result.list[1], is_inside);
  }

  // Memory.

  char* Address(Thread& thread, const Instruction& instruction, const Operand& operand, Bits size,
                bool writes) {
    Bits at = thread.Read(operand);
    if (at % size != 0) Fail("misaligned address");
    if (instruction.has(mod_shared)) {
      at = LowBits(at, 32);
      const bool is_dynamic = at >= kDynamicSharedStart && at + size <= shared_.size();
      if (at + size > Bits(kernel_.shared_bytes) && !is_dynamic) Fail("outside shared memory");
      return shared_.data() + at;
    }
    if (instruction.has(mod_local) || operand.is_in_frame) {
      if (at + size > Bits(module_.local_bytes)) Fail("outside local memory");
      return thread.local + at;
    }
    if (instruction.has(mod_param)) {
      if (at + size > Bits(kernel_.parameter_bytes)) Fail("outside the parameters");
      return const_cast<char*>(launch_.parameters.data()) + at;
    }
    auto is_in = [&](const std::vector<char>& memory) {
      return at - reinterpret_cast<Bits>(memory.data()) < memory.size();
    };
    const bool is_generic = !instruction.has(mod_global) &&
                            (is_in(shared_) || is_in(local_) || is_in(launch_.parameters));
    if (!is_generic) CheckGlobal(thread, at, size, writes);
    return reinterpret_cast<char*>(at);
  }

  void CheckGlobal(Thread& thread, Bits at, Bits size, bool writes) {
    auto holds = [&](const Region& region) { return at >= region.from && at + size <= region.to; };
    auto region = std::find_if(regions_.begin(), regions_.end(), holds);
    if (region == regions_.end()) {
      const std::optional<Region> found = options_.find_region(at);
      if (!found || !holds(*found)) Fail("illegal address");
      region = regions_.insert(regions_.end(), *found);
    }
    if (region->is_on_host) (writes ? totals_.host_bytes_written : totals_.host_bytes_read) += size;
    if (!options_.counts_sectors) return;
    // The nth time that lanes of a warp run an instruction is taken to be one access.
    std::set<Bits>& addresses =
        sectors_[{thread.index / kWarp, thread.next, thread.visits[thread.next]++}];
    const auto neighbour = addresses.lower_bound(at / kSectorBytes * kSectorBytes);
    if (neighbour == addresses.end() || *neighbour / kSectorBytes != at / kSectorBytes)
      ++(writes ? totals_.sectors_written : totals_.sectors_read);
    if (addresses.insert(at).second) (writes ? totals_.bytes_written : totals_.bytes_read) += size;
  }

  void LoadOrStore(Thread& thread, const Instruction& instruction) {
    const bool writes = instruction.opcode == op_st;
    const Operand& values = instruction.operands[writes];
    const int size = instruction.type.bytes();
    char* memory =
        Address(thread, instruction, instruction.operands[!writes], size * Length(values), writes);
    for (int i = 0; i < Length(values); ++i, memory += size) {
      Bits value = writes ? thread.Read(Element(values, i)) : 0;
      if (writes) {
        memcpy(memory, &value, size);
      } else {
        memcpy(&value, memory, size);
        thread.Write(Element(values, i),
                     instruction.type.is_signed() ? Extended(value, instruction.type) : value);
      }
    }
  }

  void Atomic(Thread& thread, const Instruction& instruction) {
    const auto& operands = instruction.operands;
    const int has_result = instruction.opcode == op_atom, size = instruction.type.bytes();
    const Operand& values = operands[has_result + 1];
    char* memory = Address(thread, instruction, operands[has_result], size * Length(values), true);
    for (int i = 0; i < Length(values); ++i, memory += size) {
      Bits old = 0, updated = thread.Read(Element(values, i));
      memcpy(&old, memory, size);
      if (instruction.has(mod_cas)) {
        updated = old == LowBits(updated, 8 * size) ? thread.Read(operands[3]) : old;
      } else {
        updated = Reduce(instruction, old, updated);
      }
      memcpy(memory, &updated, size);
      if (has_result) thread.Write(Element(operands[0], i), old);
    }
  }

  Bits ConvertAddress(const Thread& thread, const Instruction& instruction, Bits address) const {
    const char* base = nullptr;
    if (instruction.has(mod_shared)) base = shared_.data();
    if (instruction.has(mod_local)) base = thread.local;
    if (instruction.has(mod_param)) base = launch_.parameters.data();
    return instruction.has(mod_to) ? address - reinterpret_cast<Bits>(base)
                                   : address + reinterpret_cast<Bits>(base);
  }

  // Other instructions.

  // It also packs a list into one register, or unpacks one.
  static void Move(Thread& thread, const Instruction& instruction) {
    const Operand &to = instruction.operands[0], &from = instruction.operands[1];
    if (!from.name.empty()) Fail("unknown name");
    const int bits = instruction.type.bits;
    Bits value = 0;
    for (int i = 0, count = Length(from); i < count; ++i)
      value |= LowBits(thread.Read(Element(from, i)), bits / count) << i * bits / count;
    for (int i = 0, count = Length(to); i < count; ++i)
      thread.Write(Element(to, i), LowBits(value >> i * bits / count, bits / count));
  }

  static void Set(Thread& thread, const Instruction& instruction, Bits a, Bits b, bool c) {
    auto joined = [&](bool x) -> bool {
      return instruction.has(mod_and)   ? x && c
             : instruction.has(mod_or)  ? x || c
             : instruction.has(mod_xor) ? x != c
                                        : x;
    };
    const Operand& result = instruction.operands[0];
    const Type type = instruction.opcode == op_set ? instruction.source_type : instruction.type;
    const bool holds = Compare(instruction, a, b, type);
    if (instruction.opcode == op_set) {
      if (instruction.type.is_float()) Fail("not implemented");
      return thread.Write(result, LowBits(-Bits{joined(holds)}, instruction.type.bits));
    }
    thread.Write(Element(result, 0), joined(holds));
    if (Length(result) > 1)
      thread.Write(result.list[1],
                   joined(type.lanes == 2 ? Compare(instruction, a >> 16, b >> 16, type) : !holds));
  }

  // Arguments and results lie in local memory. No function here calls itself.
  void Call(Thread& thread, const Instruction& call) const {
    const int has_result = call.operands[0].name.empty();
    const Function& callee = module_.functions.at(call.operands[has_result].name);
    for (size_t i = 0; i < callee.parameters.size(); ++i) {
      memcpy(thread.local + callee.parameters[i].address,
             thread.local + call.operands[has_result + 1].list[i].value, callee.parameters[i].size);
    }
    thread.returns.push_back(thread.next);
    thread.next = callee.start;
  }

  void Return(Thread& thread) const {
    if (thread.returns.empty()) {
      thread.state = Thread::kDone;
      return;
    }
    thread.next = thread.returns.back();
    thread.returns.pop_back();
    const Instruction& call = LastOf(thread);
    if (!call.operands[0].name.empty()) return;
    const Variable& result = module_.functions.at(call.operands[1].name).results[0];
    memcpy(thread.local + call.operands[0].list[0].value, thread.local + result.address,
           result.size);
  }

  void Step(Thread& thread) {
    const Instruction& instruction = module_.code[thread.next++];
    const auto& operands = instruction.operands;
    ++thread.steps;
    if (instruction.guard.reg >= 0 && !(thread.Read(instruction.guard) & 1)) return;
    auto source = [&](size_t i) { return i < operands.size() ? thread.Read(operands[i]) : 0; };
    switch (instruction.opcode) {
      case op_mov: return Move(thread, instruction);
      case op_ld:
      case op_st: return LoadOrStore(thread, instruction);
      case op_atom:
      case op_red: return Atomic(thread, instruction);
      case op_cvta:
        return thread.Write(operands[0], ConvertAddress(thread, instruction, source(1)));
      case op_setp:
      case op_set: return Set(thread, instruction, source(1), source(2), source(3) & 1);
      case op_bra: thread.next = instruction.target; return;
      case op_brx: thread.next = operands[1].list.at(LowBits(source(0), 32)).value; return;
      case op_call: return Call(thread, instruction);
      case op_ret: return Return(thread);
      case op_exit: thread.state = Thread::kDone; return;
      case op_trap: Fail("trap");
      case op_bar:
      case op_barrier:
        if (instruction.has(mod_red)) Fail("not implemented");
        thread.state = instruction.has(mod_warp) ? Thread::kInExchange : Thread::kAtBarrier;
        return;
      case op_shfl:
      case op_vote:
      case op_redux: thread.state = Thread::kInExchange; return;
      case op_membar:
      case op_fence:
      case op_griddepcontrol:
      case op_prefetch: return;
      default:
        return thread.Write(operands.at(0),
                            Compute(instruction, source(1), source(2), source(3), source(4)));
    }
  }

  const Launch& launch_;
  const Options& options_;
  const Function& kernel_;
  const Module& module_;
  std::vector<Thread> threads_;
  const size_t frame_bytes_;
  std::vector<Bits> registers_;
  std::vector<char> local_, shared_;
  std::vector<Region> regions_;  // Those that the kernel has touched so far.
  // The addresses of each access in this block, by its warp, instruction and visit.
  std::map<std::array<int, 3>, std::set<Bits>> sectors_;
  Totals totals_;
};

}  // namespace

Totals Run(const Launch& launch, const Options& options) { return Machine(launch, options).Run(); }

}  // namespace ptx
