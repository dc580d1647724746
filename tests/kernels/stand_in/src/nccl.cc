// NCCL, between the devices of one process. A group posts all it sends, and then takes what it
// gets.
#include <chrono>

#include "arithmetic.h"
#include "driver.h"

namespace {

using Bytes = std::vector<char>;
using ptx::Type;

struct Clique {
  int size;
  std::map<std::pair<int, int>, std::deque<Bytes>> mail;  // By sender and receiver.
};
struct Communicator {
  Clique* clique;
  int rank, device;
};
struct UniqueId {
  Clique* clique;
  char unused[120];
};
struct Group {
  std::vector<Work> sends, receives;
};

// In the order of ncclDataType_t, and of ncclRedOp_t.
const Type kTypes[] = {{Type::kSigned, 8},    {Type::kUnsigned, 8}, {Type::kSigned, 32},
                       {Type::kUnsigned, 32}, {Type::kSigned, 64},  {Type::kUnsigned, 64},
                       {Type::kFloat, 16},    {Type::kFloat, 32},   {Type::kFloat, 64},
                       {Type::kBfloat, 16}};
const ptx::Opcode kReductions[] = {ptx::op_add, ptx::op_mul, ptx::op_max, ptx::op_min};
constexpr auto kPatience = std::chrono::seconds(120);

auto& mutex = Forever<std::mutex>();
auto& has_mail = Forever<std::condition_variable>();
thread_local int open_groups;
thread_local std::map<CUstream, Group> pending;

void Post(Communicator* from, int to, const char* data, size_t bytes) {
  std::lock_guard lock(mutex);
  from->clique->mail[{from->rank, to}].emplace_back(data, data + bytes);
  has_mail.notify_all();
}

Bytes Take(Communicator* to, int from, size_t bytes) {
  std::unique_lock lock(mutex);
  auto& box = to->clique->mail[{from, to->rank}];
  if (!has_mail.wait_for(lock, kPatience, [&] { return !box.empty(); }) ||
      box.front().size() != bytes) {
    FailForGood("devices disagree about a collective");
    return Bytes(bytes);
  }
  Bytes message = std::move(box.front());
  box.pop_front();
  return message;
}

int Flush() {
  if (open_groups > 0) return 0;
  for (const auto& [stream, own] : pending) {
    Enqueue(stream, [group = own] {
      for (const Work& send : group.sends) send();
      for (const Work& receive : group.receives) receive();
    });
  }
  pending.clear();
  return 0;
}

// Each peer gets `bytes`: its own part of `data` if that `is_split`, and otherwise all of it.
void SendToAll(const char* data, size_t bytes, bool is_split, Communicator* self, CUstream stream) {
  pending[stream].sends.push_back([=] {
    for (int peer = 0; peer < self->clique->size; ++peer)
      Post(self, peer, data + is_split * peer * bytes, bytes);
  });
}

int Concatenate(const char* data, char* result, size_t bytes, bool is_split, Communicator* self,
                CUstream stream) {
  SendToAll(data, bytes, is_split, self, stream);
  pending[stream].receives.push_back([=] {
    for (int peer = 0; peer < self->clique->size; ++peer)
      memcpy(result + peer * bytes, Take(self, peer, bytes).data(), bytes);
  });
  return Flush();
}

int Reduce(const char* data, char* result, size_t count, int type, int reduction, bool is_split,
           Communicator* self, CUstream stream) {
  const size_t size = kTypes[type].bytes(), bytes = count * size;
  SendToAll(data, bytes, is_split, self, stream);
  pending[stream].receives.push_back([=] {
    const ptx::Instruction combine = {kReductions[reduction], 0, kTypes[type]};
    memcpy(result, Take(self, 0, bytes).data(), bytes);
    for (int peer = 1; peer < self->clique->size; ++peer) {
      const Bytes more = Take(self, peer, bytes);
      for (size_t at = 0; at < bytes; at += size) {
        ptx::Bits a = 0, b = 0;
        memcpy(&a, result + at, size);
        memcpy(&b, &more[at], size);
        a = ptx::Compute(combine, a, b, 0, 0);
        memcpy(result + at, &a, size);
      }
    }
  });
  return Flush();
}

int Give(int* result, int value) {
  *result = value;
  return 0;
}

}  // namespace

EXPORT int ncclGroupStart() {
  ++open_groups;
  return 0;
}
EXPORT int ncclGroupEnd() {
  --open_groups;
  return Flush();
}

EXPORT int ncclAllReduce(char* data, char* result, size_t count, int type, int reduction,
                         Communicator* self, CUstream stream) {
  return Reduce(data, result, count, type, reduction, false, self, stream);
}
EXPORT int ncclReduceScatter(char* data, char* result, size_t count, int type, int reduction,
                             Communicator* self, CUstream stream) {
  return Reduce(data, result, count, type, reduction, true, self, stream);
}
EXPORT int ncclAllGather(char* data, char* result, size_t count, int type, Communicator* self,
                         CUstream stream) {
  return Concatenate(data, result, count * kTypes[type].bytes(), false, self, stream);
}
EXPORT int ncclAlltoAll(char* data, char* result, size_t count, int type, Communicator* self,
                        CUstream stream) {
  return Concatenate(data, result, count * kTypes[type].bytes(), true, self, stream);
}
EXPORT int ncclSend(char* data, size_t count, int type, int peer, Communicator* self,
                    CUstream stream) {
  pending[stream].sends.push_back([=] { Post(self, peer, data, count * kTypes[type].bytes()); });
  return Flush();
}
EXPORT int ncclRecv(char* result, size_t count, int type, int peer, Communicator* self,
                    CUstream stream) {
  const size_t bytes = count * kTypes[type].bytes();
  pending[stream].receives.push_back(
      [=] { memcpy(result, Take(self, peer, bytes).data(), bytes); });
  return Flush();
}

EXPORT int ncclGetVersion(int* version) { return Give(version, 22809); }
EXPORT int ncclGetUniqueId(UniqueId* id) {
  *id = {new Clique};
  return 0;
}
EXPORT int ncclCommInitRankConfig(Communicator** self, int size, UniqueId id, int rank, void*) {
  *self = new Communicator{id.clique, rank, CurrentContext()->device};
  return Give(&id.clique->size, size);
}
EXPORT int ncclCommInitRankScalable(Communicator** self, int size, int rank, int, UniqueId* ids,
                                    void*) {
  return ncclCommInitRankConfig(self, size, ids[0], rank, nullptr);
}
EXPORT int ncclCommCount(Communicator* self, int* count) { return Give(count, self->clique->size); }
EXPORT int ncclCommUserRank(Communicator* self, int* rank) { return Give(rank, self->rank); }
EXPORT int ncclCommCuDevice(Communicator* self, int* device) { return Give(device, self->device); }
EXPORT int ncclCommGetAsyncError(Communicator*, int* error) { return Give(error, 0); }
EXPORT int ncclCommQueryProperties() { return 0; }
EXPORT int ncclCommAbort() { return 0; }
EXPORT int ncclCommDestroy() { return 0; }
EXPORT const char* ncclGetErrorString(int) { return "not in the stand-in card"; }
EXPORT const char* ncclGetLastError(void*) { return ""; }
