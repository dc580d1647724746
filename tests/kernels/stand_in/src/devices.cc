// Devices and contexts, as the driver, the runtime and NVML tell of them. Each device is an H100.
#include "driver.h"

namespace {

constexpr int kVersion = 13000, kMostDevices = 8;
constexpr size_t kMemoryBytes = size_t{2} << 30;

CUctx_st contexts[kMostDevices] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
thread_local CUcontext context_stack[64];
thread_local int depth;

// Most calls only report a value.
template <typename T, typename Value>
CUresult Give(T* result, Value value) {
  if (result != nullptr) *result = value;
  return CUDA_SUCCESS;
}

int Attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return Setting("STAND_IN_CAPABILITY", 90) / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return Setting("STAND_IN_CAPABILITY", 90) % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return Setting("STAND_IN_MULTIPROCESSORS", 132);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 232448;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 233472;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 52428800;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

CUresult GiveText(char* result, size_t size, const std::string& text) {
  snprintf(result, size, "%s", text.c_str());
  return CUDA_SUCCESS;
}

}  // namespace

int DeviceCount() { return std::min(kMostDevices, Setting("STAND_IN_DEVICES", 2)); }
CUcontext ContextOf(int device) { return contexts + device; }
CUcontext& CurrentContext() { return context_stack[depth]; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return Give(version, kVersion); }
CUresult cuDeviceGetCount(int* count) { return Give(count, DeviceCount()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return Give(device, index); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return GiveText(name, size, "Stand-in for an NVIDIA H100");
}
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  return GiveText(id, size, "0000:e" + std::to_string(device) + ":00.0");
}
CUresult cuDeviceGetUuid(CUuuid* id, CUdevice device) {
  return Give(id, CUuuid{{static_cast<char>(device + 1)}});
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return Give(value, Attribute(attribute));
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, kMemoryBytes); }
CUresult cuMemGetInfo(size_t* free, size_t* total) {
  Give(free, kMemoryBytes);
  return Give(total, kMemoryBytes);
}
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return Give(can, 0); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  Give(flags, 0);
  return Give(is_active, 0);
}
CUresult cuDevicePrimaryCtxSetFlags(CUdevice, unsigned) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Give(context, ContextOf(device));
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return Give(&CurrentContext(), context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return Give(context, CurrentContext()); }
CUresult cuCtxPushCurrent(CUcontext context) { return Give(&context_stack[++depth], context); }
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (depth == 0) return Refuse(CUDA_ERROR_INVALID_CONTEXT, "no context was pushed");
  return Give(context, context_stack[depth--]);
}
CUresult cuCtxGetDevice(CUdevice* device) {
  if (CurrentContext() == nullptr)
    return Refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  return Give(device, CurrentContext()->device);
}
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  Give(least, 0);
  return Give(greatest, -5);
}

// The real runtime can't run on a mock driver, since it asks for private tables of functions.
EXPORT int cudaRuntimeGetVersion(int* version) { return Give(version, kVersion); }
EXPORT int cudaDriverGetVersion(int* version) { return Give(version, kVersion); }
EXPORT int cudaGetDeviceCount(int* count) { return Give(count, DeviceCount()); }
EXPORT int cudaSetDevice(int device) { return Give(&CurrentContext(), ContextOf(device)); }
EXPORT int cudaGetDevice(int* device) {
  return Give(device, CurrentContext() ? CurrentContext()->device : 0);
}
EXPORT int cudaGetLastError() { return 0; }
EXPORT int cudaPeekAtLastError() { return 0; }
EXPORT const char* cudaGetErrorString(int) { return "not in the stand-in card"; }
EXPORT const char* cudaGetErrorName(int) { return "cudaErrorStandIn"; }
// The plugin registers its own machine code, which is then never run.
EXPORT void** __cudaRegisterFatBinary(void*) { return new void*; }
EXPORT void __cudaRegisterFatBinaryEnd() {}
EXPORT void __cudaUnregisterFatBinary() {}
EXPORT void __cudaRegisterFunction() {}
EXPORT void __cudaRegisterVar() {}

// Without NVML, XLA finds no devices.
constexpr int kNvmlNotSupported = 3;
EXPORT int nvmlInit_v2() { return 0; }
EXPORT int nvmlShutdown() { return 0; }
EXPORT int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  return GiveText(version, size, "580.65.06");
}
EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  return Give(device, contexts);
}
EXPORT int nvmlDeviceGetCurrPcieLinkGeneration(void*, unsigned* generation) {
  return Give(generation, 5);
}
EXPORT int nvmlDeviceGetCurrPcieLinkWidth(void*, unsigned* lanes) { return Give(lanes, 16); }
EXPORT int nvmlDeviceGetNvLinkState() { return kNvmlNotSupported; }
EXPORT int nvmlDeviceGetNvLinkCapability() { return kNvmlNotSupported; }
EXPORT int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }
EXPORT const char* nvmlErrorString(int) { return "not in the stand-in card"; }
