// Streams and events.
#include <memory>
#include <thread>

#include "driver.h"

struct CUevent_st {
  std::shared_ptr<bool> is_reached;  // Of its latest recording, if it has one.
};

namespace {

auto& mutex = Forever<std::mutex>();
auto& progress = Forever<std::condition_variable>();
auto& streams = Forever<std::vector<CUstream>>();
thread_local int running_device = -1;

void Serve(CUstream stream) {
  running_device = stream->context->device;
  for (std::unique_lock lock(mutex);;) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    Work work = std::move(stream->queue.front());
    lock.unlock();
    work();
    work = nullptr;
    lock.lock();
    stream->queue.pop_front();
    progress.notify_all();
  }
}

CUstream NewStream() {
  CUstream stream = new CUstream_st{CurrentContext()};
  std::thread(Serve, stream).detach();
  std::lock_guard lock(mutex);
  return streams.emplace_back(stream);
}

std::shared_ptr<bool> LatestRecording(CUevent event) {
  std::lock_guard lock(mutex);
  return event->is_reached;
}

void Await(const std::shared_ptr<bool>& is_reached) {
  std::unique_lock lock(mutex);
  progress.wait(lock, [&] { return is_reached == nullptr || *is_reached; });
}

}  // namespace

int RunningDevice() { return running_device; }

CUstream Resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
    return stream;
  static CUstream defaults[8];
  CUstream& own = defaults[CurrentContext()->device];
  return own != nullptr ? own : own = NewStream();
}

CUresult Enqueue(CUstream stream, Work work) {
  stream = Resolve(stream);
  if (stream->capture != nullptr) {
    stream->latest = {AddNode(stream->capture, stream->latest, work)};
  } else {
    std::lock_guard lock(mutex);
    stream->queue.push_back(work);
    stream->has_work.notify_one();
  }
  return StickyError();
}

CUresult Synchronize(CUstream stream) {
  stream = Resolve(stream);
  std::unique_lock lock(mutex);
  progress.wait(lock, [&] { return stream->queue.empty(); });
  return StickyError();
}

void SynchronizeContext() {
  std::unique_lock lock(mutex);
  const std::vector<CUstream> all = streams;
  lock.unlock();
  for (CUstream stream : all) {
    if (stream->context == CurrentContext()) Synchronize(stream);
  }
}

CUresult cuCtxSynchronize() {
  SynchronizeContext();
  return StickyError();
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  if (CurrentContext() == nullptr)
    return Refuse(CUDA_ERROR_INVALID_CONTEXT, "a stream without a context");
  *stream = NewStream();
  return CUDA_SUCCESS;
}
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = Resolve(stream)->context;
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
  Count("waits for a stream");
  return Synchronize(stream);
}
CUresult cuStreamQuery(CUstream stream) {
  stream = Resolve(stream);
  std::lock_guard lock(mutex);
  return stream->queue.empty() ? StickyError() : CUDA_ERROR_NOT_READY;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return Enqueue(stream, [recording = LatestRecording(event)] { Await(recording); });
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return Enqueue(stream, [=] { function(data); });
}
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void* data, unsigned) {
  return Enqueue(stream, [=] { function(stream, StickyError(), data); });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (Resolve(stream)->capture != nullptr)
    return Refuse(CUDA_ERROR_NOT_SUPPORTED, "an event under capture");
  auto is_reached = std::make_shared<bool>(false);
  {
    std::lock_guard lock(mutex);
    event->is_reached = is_reached;
  }
  return Enqueue(stream, [is_reached] {
    std::lock_guard lock(mutex);
    *is_reached = true;
  });
}
CUresult cuEventQuery(CUevent event) {
  std::lock_guard lock(mutex);
  return event->is_reached == nullptr || *event->is_reached ? StickyError() : CUDA_ERROR_NOT_READY;
}
CUresult cuEventSynchronize(CUevent event) {
  Await(LatestRecording(event));
  return StickyError();
}
// No time that is measured here would mean anything.
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  *milliseconds = 0;
  return CUDA_SUCCESS;
}
