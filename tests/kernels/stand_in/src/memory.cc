// Allocations and copies. A kernel may touch its own device's allocations and pinned ones.
#include <sys/mman.h>

#include <shared_mutex>

#include "driver.h"

namespace {

constexpr size_t kGranule = 2 << 20, kMostPoisonedBytes = 64 << 20;

auto& mutex = Forever<std::shared_mutex>();
auto& allocations = Forever<std::map<uint64_t, Allocation>>();

void* Pointer(uint64_t address) { return reinterpret_cast<void*>(address); }
uint64_t AddressOf(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

uint64_t Reserve(size_t size) {
  return AddressOf(mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

CUresult Register(uint64_t from, size_t size, int device) {
  std::lock_guard lock(mutex);
  allocations[from] = {from, size, device};
  return CUDA_SUCCESS;
}

// New memory reads as NaN.
CUresult RegisterNew(uint64_t from, size_t size, int device) {
  memset(Pointer(from), 0xff, std::min(size, kMostPoisonedBytes));
  return Register(from, size, device);
}

size_t Unregister(uint64_t from) {
  SynchronizeContext();
  std::lock_guard lock(mutex);
  return allocations.extract(from).mapped().size;
}

CUresult CopyOn(CUstream stream, uint64_t to, uint64_t from, size_t bytes) {
  const CUresult result = Enqueue(stream, Copy(to, from, bytes));
  const bool is_pageable = !FindAllocation(to) || !FindAllocation(from);
  return is_pageable && Resolve(stream)->capture == nullptr ? Synchronize(stream) : result;
}

CUresult Now(const Work& work) {
  work();
  return CUDA_SUCCESS;
}

}  // namespace

std::optional<Allocation> FindAllocation(uint64_t address) {
  std::shared_lock lock(mutex);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return std::nullopt;
  const Allocation& found = (--after)->second;
  return address < found.from + found.size ? std::optional(found) : std::nullopt;
}

void* AllocateGlobals(size_t size) {
  void* memory = memset(aligned_alloc(256, size / 256 * 256 + 256), 0, size);
  Register(AddressOf(memory), size, kAnyDevice);
  return memory;
}

Work Copy(uint64_t to, uint64_t from, size_t bytes) {
  return [=] {
    Count("bytes copied", bytes);
    memmove(Pointer(to), Pointer(from), bytes);
  };
}

Work Fill(uint64_t to, unsigned value, size_t element_bytes, size_t count) {
  return [=] {
    for (size_t i = 0; i < count; ++i)
      memcpy(Pointer(to + i * element_bytes), &value, element_bytes);
  };
}

// XLA gets device memory by reserving addresses, and mapping a handle there.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = kGranule;
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t,
                     const CUmemAllocationProp* properties, unsigned long long) {
  *handle = properties->location.id + 1;
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  *address = (Reserve(size + kGranule) + kGranule - 1) / kGranule * kGranule;
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  munmap(Pointer(address), size);
  return CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return RegisterNew(address, size, handle - 1);
}
CUresult cuMemUnmap(CUdeviceptr address, size_t) {
  Unregister(address);
  return CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return RegisterNew(*address = Reserve(size), size, CurrentContext()->device);
}
CUresult cuMemFree(CUdeviceptr address) {
  return cuMemAddressFree(address, Unregister(address) + 1);
}
CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  *pointer = Pointer(Reserve(size));
  return RegisterNew(AddressOf(*pointer), size, kPinned);
}
CUresult cuMemFreeHost(void* pointer) { return cuMemFree(AddressOf(pointer)); }
CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
  return Register(AddressOf(pointer), size, kPinned);
}
CUresult cuMemHostUnregister(void* pointer) { return cuMemUnmap(AddressOf(pointer), 0); }

CUresult cuMemGetAddressRange(CUdeviceptr* from, size_t* size, CUdeviceptr address) {
  const auto found = FindAllocation(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  if (from != nullptr) *from = found->from;
  if (size != nullptr) *size = found->size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute attribute, CUdeviceptr address) {
  const auto found = FindAllocation(address);
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  auto give = [&](auto value) {
    memcpy(result, &value, sizeof value);
    return CUDA_SUCCESS;
  };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(found->device == kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_CONTEXT: return give(ContextOf(std::max(0, found->device)));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(std::max(0, found->device));
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(found->from);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(found->size);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: return give(0u);
    default:
      return Refuse(CUDA_ERROR_NOT_SUPPORTED, "pointer attribute " + std::to_string(attribute));
  }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** results,
                                CUdeviceptr address) {
  for (unsigned i = 0; i < count; ++i) {
    if (cuPointerGetAttribute(results[i], attributes[i], address) != CUDA_SUCCESS)
      *static_cast<unsigned*>(results[i]) = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CopyOn(stream, to, from, bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CopyOn(stream, to, from, bytes);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return CopyOn(stream, to, AddressOf(from), bytes);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CopyOn(stream, AddressOf(to), from, bytes);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream stream) {
  return CopyOn(stream, to, from, bytes);
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return Now(Copy(to, AddressOf(from), bytes));
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return Now(Copy(AddressOf(to), from, bytes));
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return Enqueue(stream, Fill(to, value, 1, count));
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return Enqueue(stream, Fill(to, value, 4, count));
}
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return Now(Fill(to, value, 1, count));
}
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  return Now(Fill(to, value, 4, count));
}
