#include "streams.h"

#include <deque>
#include <mutex>
#include <set>
#include <vector>

struct C_Stream_st {
  bool is_default;
  std::deque<Work> queue;
  size_t started = 0;
};

// A place in a stream: after its first `count` pieces of work.
struct C_Event_st {
  C_Stream stream = nullptr;
  size_t count = 0;
};

namespace {

using Lock = std::lock_guard<std::recursive_mutex>;
// Never destroyed, since Paddle still frees its streams while the process exits.
auto& mutex = *new std::recursive_mutex;
auto& streams = *new std::vector<C_Stream>;
auto& devices_with_a_stream = *new std::set<int>;
C_Event_st last_collective;

C_Event_st EndOf(C_Stream stream) {
  return stream ? C_Event_st{stream, stream->started + stream->queue.size()} : C_Event_st{};
}

bool IsReached(C_Event_st place) { return !place.stream || place.stream->started >= place.count; }

void RunUntil(C_Event_st place) {
  while (!IsReached(place)) {
    Work work = std::move(place.stream->queue.front());
    place.stream->queue.pop_front();
    place.stream->started++;
    work();
  }
}

void AddEvents(C_DeviceInterface* interface) {
  interface->create_event = [](C_Device, C_Event* event) {
    return *event = new C_Event_st, C_SUCCESS;
  };
  interface->destroy_event = [](C_Device, C_Event event) { return delete event, C_SUCCESS; };
  interface->record_event = [](C_Device, C_Stream stream, C_Event event) {
    Lock lock(mutex);
    return *event = EndOf(stream), C_SUCCESS;
  };
  interface->query_event = [](C_Device, C_Event event) {
    Lock lock(mutex);
    return IsReached(*event) ? C_SUCCESS : C_FAILED;
  };
  interface->synchronize_event = [](C_Device, C_Event event) {
    Lock lock(mutex);
    return RunUntil(*event), C_SUCCESS;
  };
  interface->stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    Lock lock(mutex);
    if (!IsReached(*event)) Enqueue(stream, [place = *event] { RunUntil(place); });
    return C_SUCCESS;
  };
}

}  // namespace

bool IsDefault(C_Stream stream) { return !stream || stream->is_default; }

void Enqueue(C_Stream stream, Work work) {
  if (IsDefault(stream)) return work();
  Lock lock(mutex);
  stream->queue.push_back(std::move(work));
}

void EnqueueCollective(C_Stream stream, Work work) {
  Lock lock(mutex);
  Enqueue(stream, [earlier = last_collective, work] { RunUntil(earlier), work(); });
  last_collective = EndOf(stream);
}

void Finish(C_Stream stream) {
  Lock lock(mutex);
  RunUntil(EndOf(stream));
}

void FinishAllStreams() {
  Lock lock(mutex);
  for (C_Stream stream : streams) Finish(stream);
}

void AddStreams(C_DeviceInterface* interface) {
  interface->create_stream = [](C_Device device, C_Stream* stream) {
    Lock lock(mutex);
    streams.push_back(*stream = new C_Stream_st{devices_with_a_stream.insert(device->id).second});
    return C_SUCCESS;
  };
  // As in CUDA, its work still runs, and events may still refer to it.
  interface->destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  interface->query_stream = [](C_Device, C_Stream stream) {
    Lock lock(mutex);
    return IsReached(EndOf(stream)) ? C_SUCCESS : C_FAILED;
  };
  interface->synchronize_stream = [](C_Device, C_Stream stream) { return Finish(stream), C_SUCCESS; };
  AddEvents(interface);
}

// For the stand-in for CUDA's driver.
extern "C" void testdev_enqueue(C_Stream stream, void (*function)(void*), void* argument) {
  Enqueue(stream, [=] { function(argument); });
}
