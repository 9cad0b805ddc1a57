package axumlock;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Semaphore;
import java.util.concurrent.locks.LockSupport;
import org.redisson.Redisson;
import org.redisson.api.RBucket;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;
import org.redisson.config.ShardedSubscriptionMode;

/** Redisson, driven over standard input with one command and one answer a line. */
public final class Peer {
  private final String url;
  private final ShardedSubscriptionMode sharded;
  private final List<RedissonClient> clients = new ArrayList<>();

  private Peer(String url, ShardedSubscriptionMode sharded) {
    this.url = url;
    this.sharded = sharded;
  }

  /** Takes an axum-lock address and Redisson's sharded subscription mode. */
  static void main(String[] arguments) throws InterruptedException {
    Peer peer = new Peer(arguments[0], ShardedSubscriptionMode.valueOf(arguments[1]));
    peer.clients(1);
    IO.println("ready");
    for (String line = IO.readln(); line != null; line = IO.readln()) {
      IO.println(peer.run(line.split(" ")));
    }
    System.exit(0);
  }

  static RLock lock(RedissonClient client, String kind, String name) {
    return switch (kind) {
      case "plain" -> client.getLock(name);
      case "fair" -> client.getFairLock(name);
      case "read" -> client.getReadWriteLock(name).readLock();
      case "write" -> client.getReadWriteLock(name).writeLock();
      default -> throw new IllegalArgumentException(kind);
    };
  }

  private List<RedissonClient> clients(int count) {
    while (clients.size() < count) {
      clients.add(Redisson.create(config()));
    }
    return clients.subList(0, count);
  }

  private Config config() {
    String[] parts = url.split("/");
    String[] hosts =
        Arrays.stream(parts[2].split(",")).map(host -> "redis://" + host).toArray(String[]::new);
    Config config = new Config();
    switch (parts[0]) {
      case "redis+sentinel:" ->
          config.useSentinelServers().setMasterName(parts[3]).addSentinelAddress(hosts);
      case "redis+cluster:" ->
          config.useClusterServers().setShardedSubscriptionMode(sharded).addNodeAddress(hosts);
      default -> config.useSingleServer().setAddress(hosts[0]);
    }
    return config;
  }

  /** Each command is a verb, a kind of lock and a key, and then the verb's own words. */
  private String run(String[] words) throws InterruptedException {
    if (words[0].equals("load")) {
      return new Load(clients(Integer.parseInt(words[3])), words).run();
    }
    RLock lock = lock(clients.getFirst(), words[1], words[2]);
    switch (words[0]) {
      case "lock" -> lock.lock();
      case "await" -> {
        Thread waiter = Thread.currentThread();
        Thread.ofPlatform().daemon().start(() -> reportWhenAsleep(waiter));
        lock.lock();
      }
      case "unlock" -> lock.unlock();
      case "try" -> {
        return String.valueOf(lock.tryLock());
      }
      case "count" -> count(lock, words[3], Integer.parseInt(words[4]));
      default -> throw new IllegalArgumentException(words[0]);
    }
    return "ok";
  }

  /** Prints an extra line once Redisson has parked the waiter until the next message. */
  private static void reportWhenAsleep(Thread waiter) {
    while (!isParkedOnSemaphore(waiter.getStackTrace())) {
      LockSupport.parkNanos(5_000_000);
    }
    IO.println("asleep");
  }

  private static boolean isParkedOnSemaphore(StackTraceElement[] stack) {
    List<String> classes = Arrays.stream(stack).map(StackTraceElement::getClassName).toList();
    return classes.contains(Semaphore.class.getName())
        && classes.contains(LockSupport.class.getName());
  }

  /** Adds to a counter with a read and a write, which only the lock makes safe. */
  private void count(RLock lock, String key, int times) {
    RBucket<String> counter = clients.getFirst().getBucket(key, StringCodec.INSTANCE);
    for (int done = 0; done < times; done++) {
      lock.lock();
      counter.set(String.valueOf(Long.parseLong(counter.get()) + 1));
      lock.unlock();
    }
  }
}
