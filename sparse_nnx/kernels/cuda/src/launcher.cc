// One XLA FFI handler that launches any of the kernels, on XLA's stream.
//
// It opens the driver at run time, so building it needs no CUDA header or library. The signatures
// below are those of cuda.h, with its handles as void pointers. They exist since CUDA 12.0.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

#pragma GCC visibility push(default)
extern "C" {
XLA_FFI_Error* SparseNnxLoad(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxLaunch(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxLaunchOnHost(XLA_FFI_CallFrame*);
int SparseNnxInterface();
}
#pragma GCC visibility pop

namespace sparse_nnx {
namespace {

namespace ffi = xla::ffi;

constexpr int kInterface = 1;  // Raise it, here and in launcher.py, with any change.
constexpr int64_t kBlock = 128, kMostBlocks = INT32_MAX;
constexpr size_t kMostParameterBytes = 4096;

// The tests name a stand-in, which runs the kernels on the host.
void* OpenDriver() {
  const char* other = std::getenv("SPARSE_NNX_CUDA_DRIVER");
  if (void* driver = dlopen(other != nullptr ? other : "libcuda.so.1", RTLD_NOW)) return driver;
  throw std::runtime_error(std::string("can't open the NVIDIA driver (") + dlerror() +
                           "). Install one for CUDA 12 or newer, or pass backend='xla'.");
}

void* Symbol(const char* name) {
  static void* const driver = OpenDriver();
  if (void* symbol = dlsym(driver, name)) return symbol;
  throw std::runtime_error(std::string("the NVIDIA driver has no ") + name +
                           ". Upgrade it to one for CUDA 12 or newer, or pass backend='xla'.");
}

template <typename... Args>
void Call(const char* name, Args... args) {
  const int code = reinterpret_cast<int (*)(Args...)>(Symbol(name))(args...);
  if (code == 0) return;
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(Symbol("cuGetErrorString"))(code, &text);
  // An invalid image, no binary for this card, invalid PTX, and PTX newer than the driver.
  const bool is_mismatch = code == 200 || code == 209 || code == 218 || code == 222;
  throw std::runtime_error(
      std::string(name) + " failed with error " + std::to_string(code) + ": " +
      (text != nullptr ? text : "unknown") +
      (is_mismatch ? ". Compile on the machine with this card, with a driver as new as NVRTC, or "
                     "pass backend='xla'."
                   : "."));
}

// A kernel of a library belongs to no context, so one serves every card. None is ever unloaded.
void* Kernel(std::string_view key, std::string_view image, std::string_view name) {
  static std::mutex mutex;
  static auto* kernels = new std::map<std::string, void*, std::less<>>;
  std::lock_guard<std::mutex> lock(mutex);
  if (auto found = kernels->find(key); found != kernels->end()) return found->second;
  void *library = nullptr, *kernel = nullptr, *none = nullptr;
  // The driver copies the image. A string aligns it, and ends PTX with the zero that it needs.
  Call("cuLibraryLoadData", &library, std::string(image).c_str(), none, none, 0u, none, none, 0u);
  Call("cuLibraryGetKernel", &kernel, library, std::string(name).c_str());
  return (*kernels)[std::string(key)] = kernel;
}

template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("sparse_nnx: ") + error.what());
  }
}

// Runs before XLA captures a graph. Loading is lazy, and asking for the function forces it.
ffi::Error Load(void* stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view key,
                std::string_view image, std::string_view name, int64_t, int64_t) {
  return Guarded([&] {
    void *context = nullptr, *function = nullptr;
    Call("cuStreamGetCtx", stream, &context);
    Call("cuCtxPushCurrent_v2", context);
    try {
      Call("cuKernelGetFunction", &function, Kernel(key, image, name));
    } catch (...) {
      Call("cuCtxPopCurrent_v2", &context);
      throw;
    }
    Call("cuCtxPopCurrent_v2", &context);
  });
}

// A kernel's one parameter is `Launch` in rows.cuh. The driver takes the context from the stream.
ffi::Error Launch(void* stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                  std::string_view key, std::string_view image, std::string_view name,
                  int64_t teams, int64_t lanes) {
  return Guarded([&] {
    std::vector<int64_t> words = {teams};
    auto add = [&](const ffi::AnyBuffer& x) { words.push_back(reinterpret_cast<int64_t>(x.untyped_data())); };
    for (size_t i = 0; i < args.size(); ++i) add(args.get<ffi::AnyBuffer>(i).value());
    for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value());
    const int64_t blocks = (teams * lanes + kBlock - 1) / kBlock;
    if (blocks > kMostBlocks || words.size() * sizeof(int64_t) > kMostParameterBytes) {
      throw std::runtime_error("too many ids or slots for one kernel. Pass backend='xla'.");
    }
    if (blocks == 0) return;
    void *parameters[] = {words.data()}, **extra = nullptr;
    Call("cuLaunchKernel", Kernel(key, image, name), static_cast<unsigned>(blocks), 1u, 1u,
         static_cast<unsigned>(kBlock), 1u, 1u, 0u, stream, &parameters[0], extra);
  });
}

// Both stages, for the stand-in driver. XLA's CPU runtime has no stream.
ffi::Error LaunchOnHost(ffi::RemainingArgs args, ffi::RemainingRets results, std::string_view key,
                        std::string_view image, std::string_view name, int64_t teams, int64_t lanes) {
  const ffi::Error error = Load(nullptr, args, results, key, image, name, teams, lanes);
  return error.failure() ? error : Launch(nullptr, args, results, key, image, name, teams, lanes);
}

template <typename Binding>
auto WithOperands(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("key")
      .template Attr<std::string_view>("image")
      .template Attr<std::string_view>("name")
      .template Attr<int64_t>("teams")
      .template Attr<int64_t>("lanes");
}

}  // namespace
}  // namespace sparse_nnx

namespace ffi = xla::ffi;
using sparse_nnx::WithOperands;
using Stream = ffi::PlatformStream<void*>;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxLoad, sparse_nnx::Load,
                              WithOperands(ffi::Ffi::BindInitialize().Ctx<Stream>()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxLaunch, sparse_nnx::Launch,
                              WithOperands(ffi::Ffi::Bind().Ctx<Stream>()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxLaunchOnHost, sparse_nnx::LaunchOnHost,
                              WithOperands(ffi::Ffi::Bind()));

int SparseNnxInterface() { return sparse_nnx::kInterface; }
