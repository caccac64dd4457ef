-- A spool of format 1, as a dump. Every later release must open it, so never edit it.
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1651732068;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE holders ( -- a sender's messages of one channel, or a worker's lease
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        channel TEXT NOT NULL,
        owner INTEGER, -- the sender, while it lives
        expires_at REAL -- only for a lease
    );
INSERT INTO "holders" VALUES(1,'events',2,NULL);
INSERT INTO "holders" VALUES(2,'events',2,NULL);
CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE members ( -- of groups of jobs, those that are done
        name TEXT NOT NULL,
        member INTEGER NOT NULL,
        result BLOB NOT NULL,
        PRIMARY KEY (name, member)
    );
CREATE TABLE messages (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        channel TEXT NOT NULL,
        holder INTEGER NOT NULL, -- 0: ready, -1: failed, -2: delayed, or a holders.id
        priority INTEGER NOT NULL DEFAULT 0,
        id TEXT NOT NULL,
        key TEXT,
        headers BLOB, -- MessagePack
        content_type TEXT NOT NULL,
        content_encoding TEXT,
        accepted_at REAL NOT NULL, -- Unix time, like the next two
        due_at REAL,
        expires_at REAL,
        attempts INTEGER NOT NULL DEFAULT 0,
        last_error TEXT,
        body BLOB NOT NULL
    );
INSERT INTO "messages" VALUES(1,'events',1,0,'9cdb36ae16f119d2e453-1','k',X'81A16801','application/octet-stream',NULL,1.79870403655890965462e+09,NULL,NULL,4,'down',X'00FF');
INSERT INTO "messages" VALUES(2,'events',1,0,'9cdb36ae16f119d2e453-2',NULL,NULL,'text/plain; charset=utf-8',NULL,1.79870403656053161621e+09,NULL,NULL,4,'down',X'74657874');
INSERT INTO "messages" VALUES(3,'events',1,0,'9cdb36ae16f119d2e453-3',NULL,NULL,'application/json',NULL,1.79870403656053161621e+09,NULL,NULL,4,'down',X'7B2261223A5B315D7D');
INSERT INTO "messages" VALUES(4,'events',-1,0,'9cdb36ae16f119d2e453-4',NULL,NULL,'text/plain; charset=utf-8',NULL,1.79870403656053161621e+09,NULL,NULL,1,'no good',X'626164');
INSERT INTO "messages" VALUES(5,'events',2,0,'9cdb36ae16f119d2e453-5',NULL,NULL,'application/json','gzip',1.79870403708728384972e+09,NULL,NULL,0,NULL,X'1F8B0800000000000003AB56AACA2C28484D51B22A292A4DAD05008428BC080F000000');
CREATE TABLE owners (id INTEGER PRIMARY KEY AUTOINCREMENT);
INSERT INTO "owners" VALUES(2);
CREATE INDEX messages_by_holder ON messages (channel, holder, priority DESC);
CREATE INDEX delayed_messages ON messages (channel, due_at) WHERE holder = -2;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('owners',2);
INSERT INTO "sqlite_sequence" VALUES('holders',2);
INSERT INTO "sqlite_sequence" VALUES('messages',5);
COMMIT;
