package axumlock;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import org.redisson.api.RLock;
import org.redisson.api.RPermitExpirableSemaphore;
import org.redisson.api.RedissonClient;

/**
 * One benchmark run, as the Rust peers run it. It uses the asynchronous calls and a fixed lease,
 * which spare Redisson its threads and its watchdog.
 */
final class Load {
  private static final int POOL = 10_000;
  private static final int PERMITS = 8;
  private static final AtomicLong OWNERS = new AtomicLong(1 << 20);

  private final List<Task> tasks = new ArrayList<>();
  private final int clientCount;
  private final String kind;
  private final boolean oneName;
  private final boolean isSkewed;
  private final long workMicros;
  private final long runNanos;
  private final AtomicInteger inside = new AtomicInteger();
  private final AtomicLong faults = new AtomicLong();
  private final AtomicLong heldNanos = new AtomicLong();
  private CountDownLatch running;
  private long end;

  /** The words are: load, kind, names, clients, tasks each, work in us, time in ms. */
  Load(List<RedissonClient> clients, String[] words) {
    clientCount = clients.size();
    kind = words[1];
    oneName = words[2].equals("one");
    isSkewed = words[2].equals("skewed");
    workMicros = Long.parseLong(words[5]);
    runNanos = TimeUnit.MILLISECONDS.toNanos(Long.parseLong(words[6]));
    for (int index = 0; index < clientCount * Integer.parseInt(words[4]); index++) {
      tasks.add(new Task(clients.get(index % clientCount), index % clientCount));
    }
  }

  /** Returns JSON with the same fields as the Rust peers' samples. */
  String run() throws InterruptedException {
    running = new CountDownLatch(tasks.size());
    end = System.nanoTime() + runNanos;
    tasks.forEach(Task::cycle);
    running.await();
    long[] cycles = new long[clientCount];
    tasks.forEach(task -> cycles[task.clientIndex] += task.inTime);
    long[] waits =
        tasks.stream().flatMap(task -> task.waits.stream()).mapToLong(wait -> wait).toArray();
    Arrays.sort(waits);
    return String.format(
        "{\"cycles\":%s,\"total\":%d,\"waits\":[%d,%d,%d],\"held\":%d,\"faults\":%d}",
        Arrays.toString(cycles), waits.length, waits[waits.length / 2],
        waits[(int) (waits.length * 0.99)], waits[waits.length - 1], heldNanos.get(), faults.get());
  }

  private final class Task {
    private final RedissonClient client;
    private final int clientIndex;
    private final long owner = OWNERS.incrementAndGet();
    private final List<Long> waits = new ArrayList<>();
    private long inTime;
    private RPermitExpirableSemaphore semaphore;

    Task(RedissonClient client, int clientIndex) {
      this.client = client;
      this.clientIndex = clientIndex;
    }

    void cycle() {
      long start = System.nanoTime();
      if (start >= end) {
        running.countDown();
        return;
      }
      String name = oneName ? "hot" : "n:" + owner + ":" + waits.size();
      if (isSkewed) {
        name = "n:" + (int) Math.pow(POOL, Math.random());
      }
      (kind.equals("permits") ? underPermit(name, start) : underLock(name, start))
          .whenComplete(this::next);
    }

    private CompletionStage<Void> underLock(String name, long start) {
      RLock lock = Peer.lock(client, kind, name);
      return lock.lockAsync(30, TimeUnit.SECONDS, owner)
          .thenCompose(_ -> hold(start))
          .thenCompose(_ -> lock.unlockAsync(owner));
    }

    /** A task keeps one semaphore, so that only its first cycle pays for setting the limit. */
    private CompletionStage<Void> underPermit(String name, long start) {
      CompletionStage<Boolean> ready = CompletableFuture.completedFuture(true);
      if (semaphore == null) {
        semaphore = client.getPermitExpirableSemaphore("permits:" + name);
        ready = semaphore.trySetPermitsAsync(PERMITS);
      }
      return ready
          .thenCompose(_ -> semaphore.acquireAsync(30, TimeUnit.SECONDS))
          .thenCompose(permit -> hold(start).thenCompose(_ -> semaphore.releaseAsync(permit)));
    }

    private void next(Void released, Throwable error) {
      if (error != null) {
        faults.incrementAndGet();
      }
      cycle();
    }

    private CompletionStage<Void> hold(long start) {
      long granted = System.nanoTime();
      waits.add(granted - start);
      int limit = kind.equals("permits") ? PERMITS : 1;
      if (inside.incrementAndGet() > limit && oneName && !kind.equals("read")) {
        faults.incrementAndGet();
      }
      if (workMicros == 0) {
        leave(granted);
        return CompletableFuture.completedFuture(null);
      }
      var later =
          CompletableFuture.delayedExecutor(workMicros, TimeUnit.MICROSECONDS, Runnable::run);
      return CompletableFuture.runAsync(() -> leave(granted), later);
    }

    private void leave(long granted) {
      inside.decrementAndGet();
      long now = System.nanoTime();
      if (now < end) {
        inTime++;
        heldNanos.addAndGet(now - granted);
      }
    }
  }
}
