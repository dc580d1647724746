// One XLA FFI handler that launches any of the kernels, on XLA's stream.
//
// It opens the driver at run time, so building it needs no CUDA header or library. The signatures
// below are those of cuda.h, with its handles as void pointers. They exist since CUDA 12.0.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "xla/ffi/api/ffi.h"

#pragma GCC visibility push(default)
extern "C" {
XLA_FFI_Error* SparseNnxLoad(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxLaunch(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxLaunchOnHost(XLA_FFI_CallFrame*);
int SparseNnxInterface();
int SparseNnxFfiVersion();
}
#pragma GCC visibility pop

namespace sparse_nnx {
namespace {

namespace ffi = xla::ffi;

constexpr int kInterface = 2;  // Raise it, here and in launcher.py, with any change.
constexpr size_t kMostParameterWords = 32768 / 8;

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

// What launcher.py says about one launch.
struct Attributes {
  std::string_view key, name;
  std::string_view images;          // One for each kind of card, back to back.
  ffi::Span<const int64_t> sizes;   // Of the images.
  ffi::Span<const int64_t> words;   // The kernel's one parameter, with zeros for its pointers.
  ffi::Span<const int64_t> places;  // For each operand and result, the word that points to it, or -1.
  int64_t blocks, threads;
};

// The kernel for a card, from the first image that the card can run. None is ever unloaded.
// The first call for a card needs that card's context to be current.
void* Kernel(const Attributes& launch, int32_t card) {
  static std::mutex mutex;
  static auto* kernels = new std::map<int32_t, std::map<std::string, void*, std::less<>>>;
  std::lock_guard<std::mutex> lock(mutex);
  auto& loaded = (*kernels)[card];
  if (auto found = loaded.find(launch.key); found != loaded.end()) return found->second;
  for (size_t i = 0, start = 0;; start += launch.sizes[i++]) {
    try {
      void *library = nullptr, *kernel = nullptr, *function = nullptr, *none = nullptr;
      // The driver copies the image. A string aligns it, and ends PTX with the zero that it needs.
      const std::string image(launch.images.substr(start, launch.sizes[i]));
      Call("cuLibraryLoadData", &library, image.c_str(), none, none, 0u, none, none, 0u);
      Call("cuLibraryGetKernel", &kernel, library, std::string(launch.name).c_str());
      Call("cuKernelGetFunction", &function, kernel);  // Loading is lazy, and this forces it.
      return loaded[std::string(launch.key)] = kernel;
    } catch (const std::runtime_error&) {
      if (i + 1 == launch.sizes.size()) throw;
    }
  }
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

Attributes Read(const ffi::Dictionary& given) {
  using Text = std::string_view;
  using Numbers = ffi::Span<const int64_t>;
  return {given.get<Text>("key").value(),       given.get<Text>("name").value(),
          given.get<Text>("images").value(),    given.get<Numbers>("sizes").value(),
          given.get<Numbers>("words").value(),  given.get<Numbers>("places").value(),
          given.get<int64_t>("blocks").value(), given.get<int64_t>("threads").value()};
}

// Runs before XLA captures a graph, during which nothing may be loaded.
ffi::Error Load(void* stream, int32_t card, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary given) {
  return Guarded([&] {
    void* context = nullptr;
    Call("cuStreamGetCtx", stream, &context);
    Call("cuCtxPushCurrent_v2", context);
    try {
      Kernel(Read(given), card);
    } catch (...) {
      Call("cuCtxPopCurrent_v2", &context);
      throw;
    }
    Call("cuCtxPopCurrent_v2", &context);
  });
}

// The driver takes the context from the stream.
ffi::Error Launch(void* stream, int32_t card, ffi::RemainingArgs args, ffi::RemainingRets results,
                  ffi::Dictionary given) {
  return Guarded([&] {
    const Attributes launch = Read(given);
    if (launch.words.size() > kMostParameterWords || launch.places.size() != args.size() + results.size()) {
      throw std::runtime_error("a launch is malformed. Pass backend='xla', and report this.");
    }
    // The driver copies the whole struct, also the features that it has room for and does not use.
    static thread_local int64_t words[kMostParameterWords];
    std::copy(launch.words.begin(), launch.words.end(), words);
    for (size_t i = 0; i < launch.places.size(); ++i) {
      if (launch.places[i] < 0) continue;
      const ffi::AnyBuffer buffer =
          i < args.size() ? args.get<ffi::AnyBuffer>(i).value() : *results.get<ffi::AnyBuffer>(i - args.size()).value();
      words[launch.places[i]] = reinterpret_cast<int64_t>(buffer.untyped_data());
    }
    if (launch.blocks == 0) return;
    void *parameters[] = {words}, **extra = nullptr;
    Call("cuLaunchKernel", Kernel(launch, card), static_cast<unsigned>(launch.blocks), 1u, 1u,
         static_cast<unsigned>(launch.threads), 1u, 1u, 0u, stream, &parameters[0], extra);
  });
}

// Both stages, for the stand-in driver. XLA's CPU runtime has no stream.
ffi::Error LaunchOnHost(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary given) {
  const ffi::Error error = Load(nullptr, 0, args, results, given);
  return error.failure() ? error : Launch(nullptr, 0, args, results, given);
}

template <typename Binding>
auto WithOperands(Binding binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace sparse_nnx

namespace ffi = xla::ffi;
using sparse_nnx::WithOperands;
using Stream = ffi::PlatformStream<void*>;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxLoad, sparse_nnx::Load,
                              WithOperands(ffi::Ffi::BindInitialize().Ctx<Stream>().Ctx<ffi::DeviceOrdinal>()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxLaunch, sparse_nnx::Launch,
                              WithOperands(ffi::Ffi::Bind().Ctx<Stream>().Ctx<ffi::DeviceOrdinal>()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxLaunchOnHost, sparse_nnx::LaunchOnHost,
                              WithOperands(ffi::Ffi::Bind()));

int SparseNnxFfiVersion() { return 1000 * XLA_FFI_API_MAJOR + XLA_FFI_API_MINOR; }

int SparseNnxInterface() { return sparse_nnx::kInterface; }
