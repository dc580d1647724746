// Loads code and launches it. An image is PTX, or a real cubin that is followed by a mark and its
// PTX.
#include <elf.h>

#include "driver.h"

namespace {

constexpr char kMark[] = "STAND-IN PTX";  // As in __init__.py and ptxas.
constexpr int kMostParameterBytes = 32764, kMostStaticSharedBytes = 49152;

struct Loaded : ptx::Module {
  CUcontext context;  // Null for a library, which serves all.
};

template <typename Handle>
CUresult Load(Handle* handle, const void* image, CUcontext context) {
  if (IsCapturing()) return Refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a load under capture");
  const char* text = static_cast<const char*>(image);
  if (memcmp(text, ELFMAG, SELFMAG) == 0) {  // No length is given, but its tables come last.
    const auto* elf = static_cast<const Elf64_Ehdr*>(image);
    text += std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize,
                     elf->e_phoff + elf->e_phnum * elf->e_phentsize);
    if (strncmp(text, kMark, strlen(kMark)) != 0)
      return Refuse(CUDA_ERROR_INVALID_IMAGE, "a cubin without its PTX");
    text += strlen(kMark);
  }
  auto* module = new Loaded{{}, context};
  try {
    ptx::Parse(text, AllocateGlobals, module);
  } catch (const std::exception& error) {
    return Refuse(CUDA_ERROR_INVALID_PTX, error.what());
  }
  *handle = reinterpret_cast<Handle>(module);
  return CUDA_SUCCESS;
}

template <typename Handle>
CUresult Find(Handle* handle, void* module, const char* name) {
  auto& functions = static_cast<Loaded*>(module)->functions;
  if (functions.count(name) == 0) return CUDA_ERROR_NOT_FOUND;
  *handle = reinterpret_cast<Handle>(&functions[name]);
  return CUDA_SUCCESS;
}

const ptx::Function& Unwrap(CUfunction function) {
  return *reinterpret_cast<ptx::Function*>(function);
}

std::optional<ptx::Region> FindRegion(ptx::Bits address) {
  const auto found = FindAllocation(address);
  if (!found || (found->device >= 0 && found->device != RunningDevice())) return std::nullopt;
  return ptx::Region{found->from, found->from + found->size, found->device == kPinned};
}

void RunAndCount(const ptx::Launch& launch) {
  const std::string& name = launch.kernel->name;
  const bool is_skipped = Setting("STAND_IN_SKIP_LARGE_KERNELS", 0) && launch.grid[0] > 256;
  if (StickyError() != CUDA_SUCCESS || is_skipped) return;
  // Each kernel alternates by itself. With one count for all, some would always run the same way.
  Count(name + " launches");
  const bool is_reversed = StandInCount((name + " launches").c_str()) % 2 == 0;
  try {
    const ptx::Totals totals =
        ptx::Run(launch, {is_reversed, Setting("STAND_IN_COUNT_SECTORS", 0) != 0, FindRegion});
    Count("host bytes read", totals.host_bytes_read);
    Count("host bytes written", totals.host_bytes_written);
    Count(name + " blocks", launch.grid[0]);
    Count(name + " instructions", totals.instructions);
    CountMost(name + " busiest thread", totals.busiest_thread);
    Count(name + " sectors read", totals.sectors_read);
    Count(name + " bytes read", totals.bytes_read);
    Count(name + " sectors written", totals.sectors_written);
    Count(name + " bytes written", totals.bytes_written);
  } catch (const std::exception& error) {
    FailForGood(name + ": " + error.what());
  }
}

}  // namespace

CUresult PrepareLaunch(CUfunction function, std::array<unsigned, 3> grid,
                       std::array<unsigned, 3> block, unsigned shared_bytes, void** parameters,
                       Work* work) {
  const ptx::Function& kernel = Unwrap(function);
  const int64_t threads = int64_t{block[0]} * block[1] * block[2];
  const bool fits = kernel.parameter_bytes <= kMostParameterBytes &&
                    kernel.shared_bytes <= kMostStaticSharedBytes;
  if (!fits || grid[0] == 0 || grid[0] > INT32_MAX || threads == 0 ||
      threads > kernel.most_threads) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the sizes of a launch of " + kernel.name);
  }
  ptx::Launch launch = {&kernel, grid, block, shared_bytes,
                        std::vector<char>(kernel.parameter_bytes)};
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    memcpy(&launch.parameters[kernel.parameters[i].address], parameters[i],
           kernel.parameters[i].size);
  }
  *work = [launch] { RunAndCount(launch); };
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void**) {
  const CUcontext owner = static_cast<const Loaded*>(Unwrap(function).module)->context;
  if (owner != nullptr && owner != Resolve(stream)->context)
    return Refuse(CUDA_ERROR_INVALID_HANDLE, "a function of another context");
  if (Resolve(stream)->capture != nullptr) Count(Unwrap(function).name + " captures");
  Work work;
  const CUresult result =
      PrepareLaunch(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
                    parameters, &work);
  return result == CUDA_SUCCESS ? Enqueue(stream, work) : result;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}

// XLA loads modules, each into one context.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (CurrentContext() == nullptr)
    return Refuse(CUDA_ERROR_INVALID_CONTEXT, "a module without a context");
  return Load(module, image, CurrentContext());
}
CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Find(function, module, name);
}
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  const auto& globals = reinterpret_cast<Loaded*>(module)->globals;
  if (globals.count(name) == 0) return CUDA_ERROR_NOT_FOUND;
  if (address != nullptr) *address = globals.at(name).address;
  if (size != nullptr) *size = globals.at(name).size;
  return CUDA_SUCCESS;
}

// Our launcher loads libraries.

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return Load(library, image, nullptr);
}
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return Find(kernel, library, name);
}
CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  if (CurrentContext() == nullptr)
    return Refuse(CUDA_ERROR_INVALID_CONTEXT, "a function without a context");
  *function = reinterpret_cast<CUfunction>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = Unwrap(function).shared_bytes; break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = Unwrap(function).most_threads; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t) {
  *blocks = 2048 / threads;
  return CUDA_SUCCESS;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction function,
                                                              int threads, size_t bytes, unsigned) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, bytes);
}
