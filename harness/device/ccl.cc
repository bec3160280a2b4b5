// TESTDEV_LACKS lists what this library cannot do: bool, all_to_all, send and reduce_scatter.
// The trace counts the bytes that a rank would send on a ring, as NCCL's algorithms do.
// Each rank also logs the order of its calls, which harness/call_order.py compares between ranks.

#include "ccl.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "streams.h"

struct C_CCLComm_st {
  std::string name;  // The same on all its ranks.
  size_t rank, size;
  std::vector<int> reading, writing;  // A socket for each rank, this one included.
};

namespace {

constexpr int kTimeoutMs = 120000;
constexpr size_t kIdSize = 17;

struct Dtype {
  const char* name;
  size_t size;
};
const std::map<C_DataType, Dtype> kDtypes = {
    {BOOL, {"bool", 1}},       {UINT8, {"uint8", 1}},     {INT8, {"int8", 1}},
    {INT32, {"int32", 4}},     {INT64, {"int64", 8}},     {FLOAT16, {"float16", 2}},
    {FLOAT32, {"float32", 4}}, {FLOAT64, {"float64", 8}}, {BFLOAT16, {"bfloat16", 2}},
};

FILE* OpenLog(const char* name) {
  const char *folder = getenv("TESTDEV_TRACE"), *rank = getenv("PADDLE_TRAINER_ID");
  FILE* file = fopen(folder && rank ? (std::string(folder) + name + rank).c_str() : "/dev/null", "a");
  return setlinebuf(file), file;
}

void LogOrder(const char* event, C_CCLComm comm) {
  static FILE* file = OpenLog("/order.");
  fprintf(file, "%s %s\n", event, comm->name.c_str());
}

bool Lacks(const char* feature) {
  const char* lacks = getenv("TESTDEV_LACKS");
  return lacks && strstr(lacks, feature);
}

// Traces a call that sends `share` times `count` values, and says whether its dtype is supported.
bool Accept(const char* call, C_DataType dtype, size_t count, double share) {
  auto found = kDtypes.find(dtype);
  if (found == kDtypes.end()) return false;
  Trace(call, found->second.name, count * found->second.size * share);
  return dtype != BOOL || !Lacks("bool");
}

size_t Bytes(size_t count, C_DataType dtype) { return count * kDtypes.at(dtype).size; }

// Transfers are queued, then moved together, so that no order of them can block.

struct Transfer {
  int socket;
  short direction;
  char* next;
  size_t left;
};
thread_local std::vector<Transfer> queued;

void QueueSend(C_CCLComm comm, size_t peer, const void* data, size_t bytes) {
  queued.push_back({comm->writing[peer], POLLOUT, (char*)data, bytes});
}

void QueueReceive(C_CCLComm comm, size_t peer, void* data, size_t bytes) {
  queued.push_back({comm->reading[peer], POLLIN, (char*)data, bytes});
}

bool Advance(Transfer& transfer) {
  ssize_t moved = transfer.direction == POLLOUT
                      ? send(transfer.socket, transfer.next, transfer.left, MSG_DONTWAIT | MSG_NOSIGNAL)
                      : recv(transfer.socket, transfer.next, transfer.left, MSG_DONTWAIT);
  if (moved <= 0) return moved < 0 && errno == EAGAIN;
  transfer.next += moved;
  transfer.left -= moved;
  return true;
}

C_Status MoveQueued() {
  std::vector<Transfer> transfers = std::move(queued);
  queued.clear();
  while (true) {
    std::set<std::pair<int, short>> busy;  // Transfers on one socket keep their order.
    std::vector<Transfer*> active;
    std::vector<pollfd> waits;
    for (Transfer& transfer : transfers) {
      if (transfer.left && busy.insert({transfer.socket, transfer.direction}).second) {
        active.push_back(&transfer);
        waits.push_back({transfer.socket, transfer.direction, 0});
      }
    }
    if (active.empty()) return C_SUCCESS;
    int ready = poll(waits.data(), waits.size(), kTimeoutMs);
    if (ready == 0 || (ready < 0 && errno != EINTR)) return C_FAILED;
    for (size_t i = 0; i < active.size(); i++) {
      if (waits[i].revents && !Advance(*active[i])) return C_FAILED;
    }
  }
}

// Reductions

struct Bfloat16 {
  uint16_t upper;
  Bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    upper = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t bits = uint32_t(upper) << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
  }
};

// Rounds to `Stored` after each rank, as a ring does. With `has_two_rings`, the second half of the
// values takes the ranks in reverse: NCCL too divides a call among rings, by the call's size.
template <class Stored, class Wide = Stored>
C_Status Combine(const void* parts, size_t ranks, size_t count, C_CCLReduceOp op, void* out,
                 bool has_two_rings = false) {
  const Stored* values = static_cast<const Stored*>(parts);
  for (size_t i = 0; i < count; i++) {
    bool is_reversed = has_two_rings && i >= count / 2;
    auto value_of = [&](size_t turn) { return values[(is_reversed ? ranks - 1 - turn : turn) * count + i]; };
    Wide result = value_of(0);
    for (size_t rank = 1; rank < ranks; rank++) {
      Wide next = value_of(rank);
      result = Stored(op == MAX       ? std::max(result, next)
                      : op == MIN     ? std::min(result, next)
                      : op == PRODUCT ? Wide(result * next)
                                      : Wide(result + next));
    }
    static_cast<Stored*>(out)[i] = op == AVG ? Wide(result / ranks) : result;
  }
  return C_SUCCESS;
}

// Each rank gets `count` values from every rank, `stride` values apart in `in`. No `out`, no result.
C_Status Reduce(const void* in, size_t stride, void* out, size_t count, C_DataType dtype,
                C_CCLReduceOp op, C_CCLComm comm, bool has_two_rings) {
  size_t bytes = Bytes(count, dtype), ranks = comm->size;
  std::vector<char> parts(bytes * ranks);
  for (size_t peer = 0; peer < ranks; peer++) {
    QueueSend(comm, peer, (const char*)in + Bytes(peer * stride, dtype), bytes);
    QueueReceive(comm, peer, parts.data() + peer * bytes, bytes);
  }
  if (MoveQueued() != C_SUCCESS) return C_FAILED;
  if (!out) return C_SUCCESS;
  switch (dtype) {
    case BOOL: return Combine<bool>(parts.data(), ranks, count, op, out);
    case UINT8: return Combine<uint8_t>(parts.data(), ranks, count, op, out);
    case INT8: return Combine<int8_t>(parts.data(), ranks, count, op, out);
    case INT32: return Combine<int32_t>(parts.data(), ranks, count, op, out);
    case INT64: return Combine<int64_t>(parts.data(), ranks, count, op, out);
    case FLOAT16: return Combine<_Float16, float>(parts.data(), ranks, count, op, out);
    case BFLOAT16: return Combine<Bfloat16, float>(parts.data(), ranks, count, op, out);
    case FLOAT32: return Combine<float>(parts.data(), ranks, count, op, out, has_two_rings);
    default: return Combine<double>(parts.data(), ranks, count, op, out);
  }
}

// The calls that Paddle makes

double Others(C_CCLComm comm) { return comm->size - 1; }

using Move = std::function<C_Status()>;

C_Status Issue(C_Stream stream, Move move) {
  EnqueueCollective(stream, [move] {
    if (move() == C_SUCCESS) return;
    fputs("testdev: a collective failed, since a peer has gone or does not answer\n", stderr);
    _exit(1);
  });
  return C_SUCCESS;
}

// For a call that all ranks of `comm` make.
C_Status IssueOnAll(C_CCLComm comm, C_Stream stream, Move move) {
  LogOrder("call", comm);
  return Issue(stream, move);
}

// Sends and receives between group_start and group_end move together.
thread_local std::vector<Work> grouped;
thread_local C_Stream grouped_stream;
thread_local int open_groups = 0;

C_Status IssueUnlessGrouped() {
  if (open_groups || grouped.empty()) return C_SUCCESS;
  return Issue(grouped_stream, [transfers = std::exchange(grouped, {})] {
    for (const Work& queue : transfers) queue();
    return MoveQueued();
  });
}

C_Status IssueInPair(C_Stream stream, Work queue) {
  grouped.push_back(queue);
  grouped_stream = stream;
  return IssueUnlessGrouped();
}

C_Status AllReduce(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op,
                   C_CCLComm comm, C_Stream stream) {
  if (!Accept("all_reduce", dtype, count, 2 * Others(comm) / comm->size)) return C_ERROR;
  return IssueOnAll(comm, stream, [=] { return Reduce(in, 0, out, count, dtype, op, comm, false); });
}

C_Status ReduceToRoot(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op,
                      size_t root, C_CCLComm comm, C_Stream stream) {
  if (!Accept("reduce", dtype, count, comm->rank != root)) return C_ERROR;
  out = comm->rank == root ? out : nullptr;
  return IssueOnAll(comm, stream, [=] { return Reduce(in, 0, out, count, dtype, op, comm, true); });
}

C_Status ReduceScatter(void* in, void* out, size_t count, C_DataType dtype, C_CCLReduceOp op,
                       C_CCLComm comm, C_Stream stream) {
  if (!Accept("reduce_scatter", dtype, count, Others(comm))) return C_ERROR;
  return IssueOnAll(comm, stream, [=] { return Reduce(in, count, out, count, dtype, op, comm, true); });
}

C_Status Broadcast(void* data, size_t count, C_DataType dtype, size_t root, C_CCLComm comm,
                   C_Stream stream) {
  if (!Accept("broadcast", dtype, count, comm->rank != root)) return C_ERROR;
  return IssueOnAll(comm, stream, [=] {
    if (comm->rank != root) QueueReceive(comm, root, data, Bytes(count, dtype));
    for (size_t peer = 0; comm->rank == root && peer < comm->size; peer++) {
      if (peer != root) QueueSend(comm, peer, data, Bytes(count, dtype));
    }
    return MoveQueued();
  });
}

C_Status AllGather(void* in, void* out, size_t count, C_DataType dtype, C_CCLComm comm,
                   C_Stream stream) {
  if (!Accept("all_gather", dtype, count, Others(comm))) return C_ERROR;
  return IssueOnAll(comm, stream, [=, bytes = Bytes(count, dtype)] {
    for (size_t peer = 0; peer < comm->size; peer++) {
      QueueSend(comm, peer, in, bytes);
      QueueReceive(comm, peer, (char*)out + peer * bytes, bytes);
    }
    return MoveQueued();
  });
}

C_Status AllToAll(const void** in, const size_t* in_counts, const C_DataType* in_dtypes, void** out,
                  const size_t* out_counts, const C_DataType* out_dtypes, size_t, size_t,
                  C_CCLComm comm, C_Stream stream) {
  size_t sent = 0;
  for (size_t peer = 0; peer < comm->size; peer++) sent += peer == comm->rank ? 0 : in_counts[peer];
  if (!Accept("all_to_all", in_dtypes[0], sent, 1)) return C_ERROR;
  // The caller's arrays are gone by the time that the call runs.
  for (size_t peer = 0; peer < comm->size; peer++) {
    QueueSend(comm, peer, in[peer], Bytes(in_counts[peer], in_dtypes[peer]));
    QueueReceive(comm, peer, out[peer], Bytes(out_counts[peer], out_dtypes[peer]));
  }
  return IssueOnAll(comm, stream, [transfers = std::exchange(queued, {})] {
    return queued = transfers, MoveQueued();
  });
}

C_Status Send(void* data, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm,
              C_Stream stream) {
  if (!Accept("send", dtype, count, peer != comm->rank)) return C_ERROR;
  return IssueInPair(stream, [=] { QueueSend(comm, peer, data, Bytes(count, dtype)); });
}

C_Status Receive(void* data, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm,
                 C_Stream stream) {
  if (!Accept("recv", dtype, count, 0)) return C_ERROR;
  return IssueInPair(stream, [=] { QueueReceive(comm, peer, data, Bytes(count, dtype)); });
}

// Connecting

// In Linux's abstract namespace, which leaves no files behind.
sockaddr_un AddressOf(const C_CCLRootId* id, size_t rank) {
  sockaddr_un address{AF_UNIX, {}};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "testdev-%.16s-%zu", (char*)id->data, rank);
  return address;
}

int ConnectTo(sockaddr_un address) {
  int connection = socket(AF_UNIX, SOCK_STREAM, 0);
  for (int waited = 0; waited < kTimeoutMs; waited += 10) {
    if (connect(connection, (sockaddr*)&address, sizeof address) == 0) return connection;
    usleep(10000);
  }
  return -1;
}

// Each rank connects to every rank, itself too, and writes on those connections only.
C_Status Connect(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* out) {
  auto comm = *out = new C_CCLComm_st{{(char*)id->data, kIdSize - 1}, rank, size, std::vector<int>(size), {}};
  LogOrder("join", comm);
  sockaddr_un own = AddressOf(id, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, size)) return C_FAILED;
  for (size_t peer = 0; peer < size; peer++) {
    comm->writing.push_back(ConnectTo(AddressOf(id, peer)));
    if (write(comm->writing.back(), &rank, sizeof rank) != sizeof rank) return C_FAILED;
  }
  for (size_t accepted = 0, peer; accepted < size; accepted++) {
    int connection = accept(listener, nullptr, nullptr);
    if (recv(connection, &peer, sizeof peer, MSG_WAITALL) != sizeof peer) return C_FAILED;
    comm->reading[peer] = connection;
  }
  close(listener);
  return C_SUCCESS;
}

C_Status Disconnect(C_CCLComm comm) {
  for (int connection : comm->reading) close(connection);
  for (int connection : comm->writing) close(connection);
  delete comm;
  return C_SUCCESS;
}

}  // namespace

void Trace(const char* call, const char* dtype, size_t bytes) {
  static FILE* file = OpenLog("/trace.");
  fprintf(file, "%s %s %zu\n", call, dtype, bytes);
}

void AddCollectives(C_DeviceInterface* interface) {
  interface->xccl_get_unique_id_size = [](size_t* size) { return *size = kIdSize, C_SUCCESS; };
  interface->xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    snprintf((char*)id->data, kIdSize, "%08x%08x", random(), random());
    return C_SUCCESS;
  };
  interface->xccl_comm_init_rank = Connect;
  interface->xccl_destroy_comm = Disconnect;
  interface->xccl_group_start = [] { return open_groups++, C_SUCCESS; };
  interface->xccl_group_end = [] { return open_groups--, IssueUnlessGrouped(); };
  interface->xccl_all_reduce = AllReduce;
  interface->xccl_reduce = ReduceToRoot;
  interface->xccl_broadcast = Broadcast;
  interface->xccl_all_gather = AllGather;
  if (!Lacks("reduce_scatter")) interface->xccl_reduce_scatter = ReduceScatter;
  if (!Lacks("all_to_all")) interface->xccl_all_to_all = AllToAll;
  if (!Lacks("send")) {
    interface->xccl_send = Send;
    interface->xccl_recv = Receive;
  }
}
